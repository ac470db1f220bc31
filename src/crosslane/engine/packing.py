"""From texts to a packed Batch: special tokens, truncation, token types and positions."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from crosslane.checkpoints import Tokenization
from crosslane.engine._wordpiece import Packer as NativePacker
from crosslane.engine.tokenizing import MAX_READ, Reader
from crosslane.engine.wordpiece import native_wordpiece
from crosslane.errors import InputError, TextError
from crosslane.program import Batch, Ints

Row = tuple[list[int], list[int] | None]  # the ids of a text, and of a second if it is a pair

_ALL = 2**30  # more ids than a text that is read can have


class Packed(NamedTuple):
    batch: Batch
    truncated: list[int]  # which of the texts were cut


class Packer:
    """Any number of threads may use it."""

    def __init__(self, tokenization: Tokenization, position_pad: int | None) -> None:
        self._recipe = tokenization, position_pad
        if tokenization.template.margins:  # set here, because pickling a tokenizer loses it
            tokenization.tokenizer.encode_special_tokens = True
        self.reader = Reader(tokenization.tokenizer)
        self.max_length = tokenization.max_length
        self.template = template = tokenization.template
        self.room = self.max_length - len(template.before) - len(template.after)  # for one text
        self._pad = position_pad
        self._first_position = 0 if position_pad is None else position_pad + 1
        self._longest = Batch.of([[0] * self.max_length], self._first_position).tokens
        has_marks = template.before or template.after  # or else an empty text must be refused
        self._wordpiece = native_wordpiece(tokenization.tokenizer) if has_marks else None
        marks = template.before, template.between, template.after, template.second_type
        self._native = NativePacker(*marks, self.max_length, self._first_position)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Packer, self._recipe

    def limited(self, characters: int) -> "Packer":
        """One that raises OverLimit, sooner than give `tokenizers` so many characters."""
        twin = object.__new__(Packer)  # `copy` would build it all again
        vars(twin).update(vars(self), reader=self.reader.limited(characters))
        return twin

    def pack_texts(self, texts: list[str], prompt: str = "", pool_from: int = 0) -> Packed:
        """The whole path from one or more texts to their batch."""
        if prompt:
            texts = [prompt + text[: MAX_READ + 1] for text in texts]
        if packed := self._pack_natively(texts, None, pool_from):
            return packed
        room = self.room
        rows = self.reader.leading_ids(texts, room + 1)
        truncated = [index for index, row in enumerate(rows) if len(row) > room]
        for index in truncated:
            del rows[index][room:]
        return Packed(self.pack_ids(rows, pool_from), truncated)

    def pack_pairs(self, documents: list[str], query: list[int]) -> Packed:
        """One sequence for each document, with the query before it."""
        documents = self._in_margins(documents, 1)
        if packed := self._pack_natively(documents, query, 0):
            return packed
        room = self.room - len(self.template.between)
        # Reading past the query's length shows which of the two is the longer.
        rows = self.reader.leading_ids(documents, max(room, len(query)) + 1)
        return self.pack_rows([(query, row) for row in rows])

    def read(self, texts: list[str], keep_end: bool, past: int = 0) -> list[list[int]]:
        """Enough of each text to tell that it is too long, or longer than `past` tokens.

        To a model with a written prompt, they are documents.
        """
        read = self.reader.trailing_ids if keep_end else self._leading_ids
        return read(self._in_margins(texts, 1), max(self.room, past) + 1)

    def read_rows(self, items: Sequence[Sequence[str]], keep_end: bool) -> list[Row]:
        """What `pack_rows` needs of each text, or pair of texts."""
        firsts = self.read([item[0] for item in items], keep_end)
        seconds = self.read([item[1] if len(item) > 1 else "" for item in items], keep_end)
        room = self.room
        rows: list[Row] = []
        for item, first, second in zip(items, firsts, seconds, strict=True):
            if min(len(first), len(second)) > room:  # the longer keeps an odd token, so find it
                a, b = map(len, self.reader.ids([text[:MAX_READ] for text in item]))
                first, second = cut(first, room + (a > b), keep_end), cut(second, room, keep_end)
            rows.append((first, second if len(item) > 1 else None))
        return rows

    def pack_rows(self, rows: Sequence[Row], keep_end: bool = False, pool_from: int = 0) -> Packed:
        """From ids of any length. What does not fit is cut from the end, or else from the start."""
        template, room = self.template, self.room
        between, before = template.between, len(template.before)
        kept, truncated, second_starts = [], [], []
        for index, (first, second) in enumerate(rows):
            if second is None:
                a, b = min(len(first), room), 0
                kept.append(cut(first, a, keep_end))
                second_starts.append(self.max_length)
            else:
                a, b = _share(room - len(between), len(first), len(second))
                kept.append(cut(first, a, keep_end) + between + cut(second, b, keep_end))
                second_starts.append(before + a + len(between))
            if a + b < len(first) + len(second or ()):
                truncated.append(index)
        batch = self.pack_ids(kept, pool_from)
        if template.second_type:
            starts = np.repeat(batch.offsets[:-1] + second_starts, batch.lengths)
            batch.tokens[1, np.arange(batch.token_count) >= starts] = template.second_type
        return Packed(batch, truncated)

    def pack_ids(self, rows: list[list[int]], pool_from: int = 0) -> Batch:
        """Put the special tokens around rows that are known to fit."""
        before, after = self.template.before, self.template.after
        if not (before or after or all(rows)):
            raise no_tokens(rows.index([]))
        if len(rows) == 1:  # a query, where each NumPy call counts
            ids = before + rows[0] + after
            tokens = self._longest[:, : len(ids)].copy()
            tokens[0] = ids
            offsets = np.array((0, len(ids)), np.int32)
            return self._batch(tokens, offsets, pool_from)
        batch = Batch.of([before + row + after for row in rows], self._first_position)
        return self._batch(batch.tokens, batch.offsets, pool_from)

    def query_ids(self, query: str) -> list[int]:
        """All of a query's ids: how a pair is cut depends on its full length."""
        return self._whole_ids(self._in_margins([query], 0)[0], "query")

    def prefix_end(self, prefix: str) -> int:
        """Like `prompt_end`, for a caller's own prompt, which must leave room for a text."""
        if len(self._whole_ids(prefix, "prefix")) >= self.room:
            raise InputError(f"the prefix fills the model's {self.max_length} tokens; shorten it")
        return self.prompt_end(prefix)

    def prompt_end(self, prompt: str) -> int:
        """The token that follows a prompt, counted as sentence-transformers counts it."""
        return len(self.template.before) + len(self.reader.ids([prompt])[0]) if prompt else 0

    def _in_margins(self, texts: list[str], place: int) -> list[str]:
        if self.template.margins is None:
            return texts
        left, right = self.template.margins[place]
        return [left + text + right for text in texts]

    def _whole_ids(self, text: str, name: str) -> list[int]:
        """All the ids of a query or a prefix, which `name` says."""
        if len(text) > MAX_READ:
            raise InputError(f"the {name} has more than {MAX_READ:,} characters; shorten it")
        try:
            return self._leading_ids([text], _ALL)[0]
        except TextError as error:
            raise InputError(f"the {name} {error.reason}") from None

    def _leading_ids(self, texts: list[str], count: int) -> list[list[int]]:
        if self._wordpiece is not None:
            with suppress(TextError):  # it counts spans; the general path will name the text
                return self._wordpiece.leading_ids(texts, count, self.reader.leading_ids)
        return self.reader.leading_ids(texts, count)

    def _pack_natively(
        self, texts: list[str], query: list[int] | None, pool_from: int
    ) -> Packed | None:
        if self._wordpiece is None:
            return None
        general = self.reader.leading_ids
        try:
            tokens, offsets, truncated = self._native.pack(self._wordpiece, texts, query, general)
        except TextError:  # as in `_leading_ids`
            return None
        return Packed(self._batch(tokens, offsets, pool_from), truncated)

    def _batch(self, tokens: Ints, offsets: Ints, pool_from: int) -> Batch:
        batch = Batch(tokens, offsets, pool_from)
        if self._pad is not None and self._pad in tokens[0]:
            self._skip_pads(batch)
        return batch

    def _skip_pads(self, batch: Batch) -> None:
        """A pad token spelled out in a text has a fixed position, and the count passes over it."""
        ids, _, positions = batch.tokens
        is_pad = ids == self._pad
        earlier = np.cumsum(is_pad) - is_pad
        positions -= earlier - np.repeat(earlier[batch.offsets[:-1]], batch.lengths)
        positions[is_pad] = self._pad


def no_tokens(index: int) -> TextError:
    return TextError(index, "has no tokens, and this model adds none of its own; leave it out")


def cut(ids: list[int], count: int, keep_end: bool) -> list[int]:
    return ids[max(len(ids) - count, 0) :] if keep_end else ids[:count]


def _share(room: int, first: int, second: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps when the longer is cut first.

    If both must be cut they get half each, and an odd token goes to the longer, or in a tie to
    the second.
    """
    if first > second:
        second = min(second, room // 2)
        return min(first, room - second), second
    first = min(first, room // 2)
    return first, min(second, room - first)
