"""How each byte-level vocabulary cuts text into words. A file gives only the rule's name."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_SPACE = r"\s+(?!\S)|\s+"
_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACE}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_LINES = rf"\s*[\r\n]+|{_SPACE}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    starts: bool = False  # whether a prompt starts with BOS, if the file does not say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, as_bytes])


_LLAMA3 = Splitting((rf"{_WORD}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_LINES}",), True, True)
_QWEN2 = Splitting((rf"{_WORD}|\p{{N}}|{_SIGNS}[\r\n]*|{_LINES}",))

# By tokenizer.ggml.pre
SPLITTINGS = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": Splitting((_GPT2,)),
    "smollm": Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": Splitting((rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_LINES}",), True, True),
}
