"""A tokenizer from a GGUF file's keys, set up to give the ids that llama.cpp gives."""

import reprlib

import numpy as np
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from crosslane.checkpoints.dialect import Dialect
from crosslane.checkpoints.gguf.file import File
from crosslane.checkpoints.gguf.splitting import SPLITTINGS
from crosslane.checkpoints.tokenizer import Template, Tokenization

_KEY = "tokenizer.ggml."
_SPACE = "\u2581"
_MAX_TOKEN = 2**12  # characters
_MAX_PIECE = 2**7  # of SentencePiece, each of whose tokens is tried at every cut

# The keys spell some roles their own way.
_ROLES = {"unk": "unknown", "sep": "seperator", "pad": "padding"}
# Files name one end, and models stop at several: Llama 3's end of a turn is not its end of text.
_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")


class Vocabulary:
    def __init__(self, file: File, rows: int) -> None:
        """`rows` is how many tokens the model has weights for."""
        self._file = file
        kinds = {
            "gpt2": self._byte_pairs,
            "llama": self._sentence_pieces,
            "bert": self._word_pieces,
        }
        self._kind = file.require(_KEY + "model", str)
        if self._kind not in kinds:
            raise file.unsupported(
                f"the tokenizer {reprlib.repr(self._kind)}", f"a model with {', '.join(kinds)}"
            )
        self._tokens = tokens = file.strings(_KEY + "tokens")
        if not 0 < len(tokens) <= rows:
            raise file.damaged(f"it has {len(tokens)} tokens, and weights for {rows}")
        if max(map(len, tokens)) > (most := _MAX_PIECE if self._kind == "llama" else _MAX_TOKEN):
            raise file.damaged(f"it has a token of more than {most} characters")
        self._types = np.full(len(tokens), TokenType.NORMAL)
        if _KEY + "token_type" in file.values:
            self._types = file.numbers(_KEY + "token_type", len(tokens))
        self._defaults: dict[str, int] = {}  # the roles' ids, where the file names none
        self._starts = False
        self._tokenizer = kinds[self._kind]()
        self._add_whole_tokens()

    def dialect(self, embeds: bool) -> Dialect:
        """Only an embedder's text is given an end: a generator would not go on from one."""
        tokenizer, tokens = self._tokenizer, self._tokens
        around = {
            "before": self._added("bos", self._starts),
            "after": self._added("eos", False) if embeds else [],
        }
        tokenizer.post_processor = processors.TemplateProcessing(
            "before $A after",
            "before $A after before $B after",
            [
                {"id": at, "ids": ids, "tokens": [tokens[i] for i in ids]}
                for at, ids in around.items()
            ],
        )
        ids = {role: self._id(role) for role in ("bos", "eos", "unk", "sep", "pad", "mask")}
        special = {f"{role}_token": tokens[id_] for role, id_ in ids.items() if id_ is not None}
        ends = [id_ for id_ in self._of_type(TokenType.CONTROL) if tokens[id_] in _ENDS]
        ends += [id_ for id_ in map(self._id, ("eos", "eot", "eom")) if id_ is not None]
        template = self._file.get("tokenizer.chat_template", "") or None
        return Dialect(tokenizer, template, special, frozenset(ends))

    def tokenization(self, max_length: int) -> Tokenization:
        if self._kind == "bert":
            first = self._id("cls")
            sep = [self._require("sep")]
            template = Template([self._require("bos") if first is None else first], sep, sep, 1)
        else:
            before, after = self._added("bos", self._starts), self._added("eos", False)
            template = Template(before, after + before, after, 0)
        return Tokenization(self._tokenizer, template, max_length)

    def _id(self, role: str) -> int | None:
        key = f"{_KEY}{_ROLES.get(role, role)}_token_id"
        if key not in self._file.values:
            default = self._defaults.get(role)
            return default if default is not None and default < len(self._tokens) else None
        id_ = self._file.require(key, int)
        if id_ in (-1, 2**32 - 1):  # some converters' word for none
            return None
        if not 0 <= id_ < len(self._tokens):
            raise self._file.damaged(f"{key} is {id_}, and there are {len(self._tokens)} tokens")
        return id_

    def _require(self, role: str) -> int:
        if (id_ := self._id(role)) is None:
            raise self._file.damaged(f"it needs a {role} token, and names none")
        return id_

    def _added(self, role: str, default: bool) -> list[int]:
        return [self._require(role)] if self._file.get(f"{_KEY}add_{role}_token", default) else []

    def _of_type(self, *types: TokenType) -> list[int]:
        return [int(id_) for id_ in np.flatnonzero(np.isin(self._types, types))]

    def _ids(self) -> dict[str, int]:
        """Without the fillers that pad the vocabulary to the table, which spell nothing."""
        used = np.flatnonzero(self._types != TokenType.UNUSED)
        count = int(used[-1]) + 1 if len(used) else 0
        ids = dict(zip(self._tokens, range(count), strict=False))
        if len(ids) < count:
            twice = next(token for id_, token in enumerate(self._tokens) if ids[token] != id_)
            raise self._file.damaged(f"it has the token {reprlib.repr(twice)} twice")
        return ids

    def _add_whole_tokens(self) -> None:
        """These are found in a text before it is normalized or cut into words."""
        special = {*self._of_type(TokenType.CONTROL, TokenType.UNKNOWN)}
        whole = [
            AddedToken(self._tokens[id_], normalized=False, special=id_ in special)
            for id_ in sorted({*special, *self._of_type(TokenType.USER_DEFINED)})
        ]
        self._tokenizer.add_tokens(whole)

    def _byte_pairs(self) -> Tokenizer:
        name = self._file.get(_KEY + "pre", "default")
        if name not in SPLITTINGS:
            raise self._file.unsupported(
                f"the pre-tokenizer {reprlib.repr(name)}", f"a model with {', '.join(SPLITTINGS)}"
            )
        splitting, ids, merges = SPLITTINGS[name], self._ids(), []
        for merge in self._file.strings(_KEY + "merges"):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise self._file.damaged(f"the merge {reprlib.repr(merge)} is not of its tokens")
            merges.append((left, right))
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        tokenizer.pre_tokenizer = splitting.pre_tokenizer()
        tokenizer.decoder = decoders.ByteLevel()
        self._starts = splitting.starts
        return tokenizer

    def _sentence_pieces(self) -> Tokenizer:
        """It joins the two neighbours whose union scores best, which a list of merges can say."""
        self._defaults, self._starts = {"unk": 0, "bos": 1, "eos": 2}, True
        tokens, ids = self._tokens, self._ids()
        scores = self._file.numbers(_KEY + "scores", len(tokens)).tolist()
        ranked = [
            (-scores[id_], -cut, token[:cut], token[cut:])  # in a tie, grow from the left
            for id_ in self._of_type(TokenType.NORMAL)
            for token in (tokens[id_],)
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        merges = [(left, right) for *_, left, right in sorted(ranked)]
        unknown = self._token(ids, "unk")
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
        into: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._file.get(_KEY + "add_space_prefix", True):
            into.insert(0, normalizers.Prepend(_SPACE))
            back.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer = normalizers.Sequence(into)
        tokenizer.decoder = decoders.Sequence(back)
        return tokenizer

    def _word_pieces(self) -> Tokenizer:
        """The file marks the pieces that start a word, and WordPiece those that go on with one."""
        self._defaults = {"unk": 100, "bos": 101, "sep": 102}
        # Older files do not say, and only a cased vocabulary has a capital.
        lowercase = self._file.get(
            _KEY + "normalizer.lowercase", f"{_SPACE}The" not in self._tokens
        )
        strip_accents = self._file.get(_KEY + "normalizer.strip_accents", lowercase)
        unmarked = {*self._of_type(TokenType.CONTROL, TokenType.UNKNOWN)}
        for id_, token in enumerate(self._tokens):
            if token.startswith(_SPACE):
                self._tokens[id_] = token[1:]
            elif id_ not in unmarked and not (token.startswith("[") and token.endswith("]")):
                self._tokens[id_] = "##" + token
        ids = self._ids()
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=self._token(ids, "unk")))
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=strip_accents
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def _token(self, ids: dict[str, int], role: str) -> str:
        if (token := self._tokens[self._require(role)]) not in ids:
            raise self._file.damaged(f"its {role} token is marked as unused")
        return token
