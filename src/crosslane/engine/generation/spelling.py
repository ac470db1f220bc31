"""From token ids back to text, a token at a time."""

import codecs
import json
import re
from collections.abc import Sequence

from crosslane.checkpoints.dialect import Dialect

# Byte-level BPE writes a byte as itself if that is visible, and the rest as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Speller:
    def __init__(self, dialect: Dialect) -> None:
        self._tokenizer = tokenizer = dialect.tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._silent = dialect.stop_ids | {id_ for id_, token in added.items() if token.special}
        steps = {} if tokenizer.decoder is None else json.loads(tokenizer.decoder.__getstate__())
        kinds = {step.get("type") for step in steps.get("decoders", [steps])}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds
        self._known: dict[int, bytes] = {}

    def bytes_of(self, token_id: int) -> bytes:
        """In the middle of a text. A special token gives its name, and a spare id nothing."""
        spelled = self._known.get(token_id)
        if spelled is None:
            spelled = self._known[token_id] = self._spell(token_id)
        return spelled

    def start(self, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> "Writer":
        return Writer(self, not any(map(self.is_text, prompt_ids)), stop)

    def is_text(self, token_id: int) -> bool:
        return token_id not in self._silent and self._tokenizer.id_to_token(token_id) is not None

    def opening_bytes_of(self, token_id: int) -> bytes:
        """At the very start of a text, where SentencePiece drops the space that it put there."""
        spelled = self.bytes_of(token_id)
        if self._byte_level or not spelled.startswith(b" "):
            return spelled
        return str(self._tokenizer.decode([token_id])).encode()

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_level:
            coded = all(character in _BYTE_OF for character in token)  # an added one may not be
            return bytes(map(_BYTE_OF.__getitem__, token)) if coded else token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        decoder = self._tokenizer.decoder
        after_a_word = f"a {token}" if decoder is None else str(decoder.decode(["a", token]))
        return after_a_word[1:].encode()


class Writer:
    """The text that one sequence adds to its prompt. Special tokens are left out."""

    def __init__(self, speller: Speller, opening: bool, stop: Sequence[str]) -> None:
        self._speller, self._opening, self._stops = speller, opening, stop
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def add(self, token_id: int) -> str:
        """What is now safe to send: whole characters, and none that may begin a stop string."""
        if self.stopped:
            return ""
        spelled = self._speller.bytes_of(token_id)
        if not self._speller.is_text(token_id):
            if spelled.decode(errors="replace") not in self._stops:
                return ""
            text, self.stopped = self.flush(), True
            return text
        if self._opening:
            spelled, self._opening = self._speller.opening_bytes_of(token_id), False
        return self._release(self._characters.decode(spelled))

    def flush(self) -> str:
        """What was held back, once no more will come. An unfinished character is U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._characters.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        safe = min(_where_it_may_begin(stop, text) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _where_it_may_begin(stop: str, text: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
