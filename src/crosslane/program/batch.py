"""Packed batches: the tokens of many sequences end to end, with no padding."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from crosslane.program._rows import first_copies
from crosslane.program.items import Items

Ints = NDArray[np.int32]


class Batch:
    """Sequence i is columns offsets[i] to offsets[i + 1] of `tokens`.

    tokens   ids        101 7592 102 | 101 2088 999 102
             types        0    0   0 |   0    0   0   0
             positions    0    1   2 |   0    1   2   3
    offsets               0              3                7

    For a Program that takes items, sequence i is row i of `items`, and its tokens are zeros.
    """

    __slots__ = ("items", "offsets", "pool_from", "sequence_count", "token_count", "tokens")

    def __init__(
        self, tokens: Ints, offsets: Ints, pool_from: int = 0, items: Items | None = None
    ) -> None:
        self.tokens = tokens  # [3, token count], each row contiguous
        self.offsets = offsets  # [sequence count + 1], from 0
        # Pool starts at this token of each sequence, or at its last if the sequence is shorter.
        # Some models keep their prompt out of the mean this way.
        self.pool_from = pool_from
        self.items = items
        self.token_count: int = tokens.shape[1]
        self.sequence_count = len(offsets) - 1

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], first_position: int = 0) -> Self:
        """Pack lists of ids, with token type 0 and positions that count up."""
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        offsets = np.zeros(len(sequences) + 1, np.int32)
        np.cumsum(lengths, out=offsets[1:])
        count = int(offsets[-1])
        tokens = np.zeros((3, count), np.int32)
        rows = (row for row in sequences)  # a loop in Python, where the GIL can change hands
        tokens[0] = np.fromiter(chain.from_iterable(rows), np.int32, count)
        tokens[2] = np.arange(count) - np.repeat(offsets[:-1] - first_position, lengths)
        return cls(tokens, offsets)

    @classmethod
    def of_items(cls, items: Items, length: int) -> Self:
        """`length` is the Program's `max_length`."""
        tokens = np.zeros((3, len(items) * length), np.int32)
        return cls(tokens, np.arange(len(items) + 1, dtype=np.int32) * length, 0, items)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """One after another. They must pool from the same token."""
        if len(batches) == 1:
            return batches[0]
        offsets = [0]
        for batch in batches:
            start = offsets[-1]
            if batch.sequence_count == 1:
                offsets.append(start + batch.token_count)
            else:
                offsets += (batch.offsets[1:] + start).tolist()
        tokens = np.concatenate([batch.tokens for batch in batches], axis=1)
        parts = [batch.items for batch in batches if batch.items is not None]
        items = np.concatenate(parts) if parts else None
        return cls(tokens, np.array(offsets, np.int32), batches[0].pool_from, items)

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def slice(self, start: int, stop: int) -> Self:
        """Sequences `start` to `stop`, sharing this batch's tokens."""
        offsets = self.offsets[start : stop + 1]
        tokens = self.tokens[:, offsets[0] : offsets[-1]]
        items = None if self.items is None else self.items[start:stop]
        return type(self)(tokens, offsets - offsets[0], self.pool_from, items)

    def distinct(self) -> tuple[Self, NDArray[np.intp] | None]:
        """Leave out repeated sequences. If there were any, also say where each one now is."""
        if self.sequence_count == 1 or self.items is not None:
            return self, None
        if not (firsts := first_copies(self.tokens, self.offsets)):
            return self, None
        kept, lengths = np.arange(self.sequence_count) == firsts, self.lengths
        tokens = np.compress(np.repeat(kept, lengths), self.tokens, axis=1)
        offsets = np.cumsum(np.append(0, lengths[kept]), dtype=np.int32)
        return type(self)(tokens, offsets, self.pool_from), (np.cumsum(kept) - 1)[firsts]

    def split(self, max_tokens: int, max_sequences: int) -> list[Self]:
        """Cut into consecutive batches within the limits. A longer sequence goes alone."""
        count = self.sequence_count
        if self.token_count <= max_tokens and count <= max_sequences:
            return [self] if count else []
        return list(self.parts(max_tokens, max_sequences))

    def parts(self, max_tokens: int, max_sequences: int) -> Iterator[Self]:
        """`split`, one at a time."""
        start, count = 0, self.sequence_count
        while start < count:
            end = int(self.offsets[start]) + max_tokens
            fitting = int(np.searchsorted(self.offsets, end, side="right")) - 1
            stop = max(start + 1, min(fitting, start + max_sequences))
            yield self.slice(start, stop)
            start = stop


class Timing(NamedTuple):
    """A batch's way through a lane, on the clock of `time.monotonic`."""

    called: float
    launched: float  # it is staged, and the device may take it
    started: float  # its input has arrived, and so has its turn
    ended: float
    returned: float  # the result is in the caller's hands
