"""A batch as the kernels read it: one int32 buffer, laid out for a bucket of token counts.

A graph's grids and addresses are fixed, so all that varies between batches is data here:

    counts    tokens, sequences, attention tiles, pool_from
    tokens    [3, bucket]     ids, types, positions
    offsets   [sequences + 1]
    tiles     [3, tiles]      for each tile of queries: its sequence's begin and end, and its own
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from crosslane.program import Batch, Ints, Rows

MAX_SEQUENCES = 2048

Array = TypeVar("Array", Tensor, Ints)


@dataclass(frozen=True)
class Fields(Generic[Array]):
    counts: Array
    tokens: Array
    offsets: Array
    tiles: Array


def bucket_size(tokens: int) -> int:
    """Powers of two while a pass is bound by launches, then steps of at most a quarter."""
    power = max(16, 1 << (tokens - 1).bit_length())
    return power if power <= 512 else tokens + -tokens % (power // 8)


def bucket_sizes(max_tokens: int) -> list[int]:
    sizes = [bucket_size(1)]
    while sizes[-1] < max_tokens:
        sizes.append(bucket_size(sizes[-1] + 1))
    return sizes


@dataclass(frozen=True)
class Bucket:
    tokens: int

    @property
    def sequences(self) -> int:
        return min(self.tokens, MAX_SEQUENCES)

    @property
    def tile_rows(self) -> int:
        """Queries in one attention tile. Small tiles spread a short batch over more of the GPU."""
        return 16 if self.tokens <= 256 else 64

    def rows(self, rows: Rows) -> int:
        return self.tokens if rows is Rows.TOKENS else self.sequences

    @property
    def size(self) -> int:
        return sum(self._field_sizes())

    def fields(self, buffer: Array) -> Fields[Array]:
        a, b, c, d = accumulate(self._field_sizes())
        return Fields(
            buffer[:a], buffer[a:b].reshape(3, -1), buffer[b:c], buffer[c:d].reshape(3, -1)
        )

    def _field_sizes(self) -> tuple[int, int, int, int]:
        # Multiples of 16, so that every bucket shares one compiled form of each kernel.
        tiles = self.sequences + self.tokens // self.tile_rows
        return 16, 3 * self.tokens, self.sequences + 16, 3 * (tiles + -tiles % 16)


def stage(batch: Batch, fields: Fields[Ints], tile_rows: int) -> None:
    tokens, sequences = batch.token_count, batch.sequence_count
    fields.tokens[:, :tokens] = batch.tokens
    fields.offsets[: sequences + 1] = batch.offsets

    begins, ends = batch.offsets[:-1], batch.offsets[1:]
    firsts = begins
    if tokens > tile_rows:
        per_sequence = (ends - begins + (tile_rows - 1)) // tile_rows
        before = (per_sequence.cumsum() - per_sequence).repeat(per_sequence)
        begins, ends = begins.repeat(per_sequence), ends.repeat(per_sequence)
        firsts = begins + (np.arange(len(begins)) - before) * tile_rows
    tiles = len(begins)
    fields.tiles[0, :tiles], fields.tiles[1, :tiles], fields.tiles[2, :tiles] = begins, ends, firsts
    fields.counts[:4] = tokens, sequences, tiles, batch.pool_from
