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

from torch import Tensor

from crosslane.backends.cuda._link import Stager
from crosslane.program import Batch, Ints, Rows, Value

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

    def rows(self, value: Value) -> int:
        return self.tokens if value.rows is Rows.TOKENS else self.sequences

    @property
    def item_words(self) -> int:
        return 0

    def blank(self, max_length: int) -> Batch:
        """A batch that fills it, to time."""
        length = 16 if max_length >= 16 else 1
        return Batch.of([[0] * length] * (self.tokens // length))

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


def stager(bucket: Bucket, buffer: Ints) -> Stager:
    """What writes a batch into `buffer`."""
    fields = bucket.fields(buffer)
    return Stager(fields.counts, fields.tokens, fields.offsets, fields.tiles, bucket.tile_rows)
