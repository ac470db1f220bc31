"""Packed batches: the tokens of many sequences end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequence i is columns offsets[i] to offsets[i + 1] of `tokens`.

    tokens   ids        101 7592 102 | 101 2088 999 102
             types        0    0   0 |   0    0   0   0
             positions    0    1   2 |   0    1   2   3
    offsets               0              3                7
    """

    tokens: Ints  # [3, token count], each row contiguous
    offsets: Ints  # [sequence count + 1], from 0
    # Pool starts at this token of each sequence, or at its last if the sequence is shorter.
    # Some models keep their prompt out of the mean this way.
    pool_from: int = 0

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], first_position: int = 0) -> Self:
        """Pack lists of ids, with token type 0 and positions that count up."""
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        offsets = np.zeros(len(sequences) + 1, np.int32)
        np.cumsum(lengths, out=offsets[1:])
        count = int(offsets[-1])
        tokens = np.zeros((3, count), np.int32)
        tokens[0] = np.fromiter(chain.from_iterable(sequences), np.int32, count)
        tokens[2] = np.arange(count) - np.repeat(offsets[:-1] - first_position, lengths)
        return cls(tokens, offsets)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """One after another. They must pool from the same token."""
        if len(batches) == 1:
            return batches[0]
        offsets = [0]
        for batch in batches:
            start = offsets[-1]
            offsets += [start + end for end in batch.offsets.tolist()[1:]]
        tokens = np.concatenate([batch.tokens for batch in batches], axis=1)
        return cls(tokens, np.array(offsets, np.int32), batches[0].pool_from)

    @property
    def token_count(self) -> int:
        return self.tokens.shape[1]  # type: ignore[no-any-return]

    @property
    def sequence_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def slice(self, start: int, stop: int) -> Self:
        """Sequences `start` to `stop`, sharing this batch's tokens."""
        offsets = self.offsets[start : stop + 1]
        tokens = self.tokens[:, offsets[0] : offsets[-1]]
        return type(self)(tokens, offsets - offsets[0], self.pool_from)

    def distinct(self) -> tuple[Self, list[int] | None]:
        """Leave out repeated sequences. If there were any, also say where each one now is."""
        count = self.sequence_count
        if count == 1:
            return self, None
        spans = list(pairwise((self.offsets * self.tokens.itemsize).tolist()))
        ids = self.tokens[0].tobytes()
        if len({ids[start:stop] for start, stop in spans}) == count:
            return self, None
        rows = [row.tobytes() for row in self.tokens]
        places: dict[tuple[bytes, ...], int] = {}
        where = [places.setdefault(tuple(r[a:b] for r in rows), len(places)) for a, b in spans]
        tokens = np.stack([np.frombuffer(b"".join(r), np.int32) for r in zip(*places, strict=True)])
        offsets = np.cumsum([0, *(len(key[0]) for key in places)]) // self.tokens.itemsize
        return type(self)(tokens, offsets.astype(np.int32), self.pool_from), where

    def split(self, max_tokens: int, max_sequences: int) -> list[Self]:
        """Cut into consecutive batches within the limits. A longer sequence goes alone."""
        count = self.sequence_count
        if self.token_count <= max_tokens and count <= max_sequences:
            return [self] if count else []
        parts = []
        start = 0
        while start < count:
            end = int(self.offsets[start]) + max_tokens
            fitting = int(np.searchsorted(self.offsets, end, side="right")) - 1
            stop = max(start + 1, min(fitting, start + max_sequences))
            parts.append(self.slice(start, stop))
            start = stop
        return parts


class Timing(NamedTuple):
    """A batch's way through a lane, on the clock of `time.monotonic`."""

    called: float
    launched: float  # it is staged, and the device may take it
    started: float  # its input has arrived, and so has its turn
    ended: float
    returned: float  # the result is in the caller's hands
