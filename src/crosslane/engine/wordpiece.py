"""A native fast path for BERT's tokenizer, which otherwise caps the GPU at a fifth of its rate.

That tokenizer normalizes and splits nearly every character without regard to its neighbours. So
the native code asks once what becomes of each character that it meets, and needs no Unicode tables
that could differ from those of `tokenizers`. It hands over the exceptions. The ids are the same.
"""

from functools import partial

from tokenizers import Tokenizer
from tokenizers.models import WordPiece as WordPieceModel
from tokenizers.normalizers import NFD, BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from crosslane.engine._wordpiece import WordPiece
from crosslane.engine.tokenizing import MAX_READ

_MAX_ADDED_TOKENS = 64  # each is searched for in turn
_SURROGATES = range(0xD800, 0xE000)
_DECOMPOSER = NFD()


def native_wordpiece(tokenizer: Tokenizer) -> WordPiece | None:
    """None unless the tokenizer is exactly BERT's kind."""
    model, normalizer, splitter = tokenizer.model, tokenizer.normalizer, tokenizer.pre_tokenizer
    if not (
        isinstance(model, WordPieceModel)
        and isinstance(normalizer, BertNormalizer)
        and isinstance(splitter, BertPreTokenizer)
    ):
        return None

    tokens = tokenizer.get_added_tokens_decoder().values()
    added = [normalizer.normalize_str(token.content) for token in tokens]
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    if (
        len(added) > _MAX_ADDED_TOKENS
        or any(token.split() != [token] for token in added)  # it could span white space
        or model.unk_token not in vocabulary
    ):
        return None

    return WordPiece(
        vocabulary,
        model.continuing_subword_prefix,
        vocabulary[model.unk_token],
        model.max_input_chars_per_word,
        added,
        MAX_READ,
        partial(_spell, normalizer, splitter),
    )


def _spell(normalizer: BertNormalizer, splitter: BertPreTokenizer, code: int) -> str | None:
    """A character's normal form, with a space wherever a word ends. None if that is not sure."""
    if code in _SURROGATES:
        return None
    normal = normalizer.normalize_str(chr(code))
    strips = normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents
    if strips and _holds_combining_mark(normal):  # stripping sorts them, and leaves a few kinds
        return None
    return " ".join(word for word, _ in splitter.pre_tokenize_str(f"a{normal}a"))[1:-1]


def _holds_combining_mark(text: str) -> bool:
    """Any other character keeps apart the mark that is sorted last and one that is sorted first."""
    probe = "".join(f"\u0345{character}\u0334" for character in text)
    return bool(_DECOMPOSER.normalize_str(probe) != probe)
