"""A batch of items as the kernels read it. A bucket is a whole number of items.

The fields of `staging.py` always describe a full bucket, so every row of every value is written,
and stays finite. Only Feed and the way out look at the live count, which is `counts[LIVE]`. The
items follow the fields, as they came.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.cuda.staging import Bucket, stager
from crosslane.program import Batch, Form, Ints, Program, Rows, Value

LIVE = 4
EVERY = 5  # this count is more than any value has rows

_COPIERS, _LEAST_PIECE = 8, 2**20  # threads, and the bytes that are worth waking one for
_copiers = ThreadPoolExecutor(_COPIERS - 1, "crosslane staging")


def item_count(items: int) -> int:
    """Powers of two, and from 32 on the halves between them. Each one costs tuning and a graph."""
    power = 1 << (items - 1).bit_length()
    return power if power <= 32 else items + -items % (power // 4)


def item_counts(max_items: int) -> list[int]:
    """The largest comes first: it is the one to tune a shared choice on."""
    return sorted({item_count(count) for count in range(1, max_items + 1)}, reverse=True)


@dataclass(frozen=True)
class ItemBucket(Bucket):
    length: int  # of an item, in tokens
    form: Form

    @classmethod
    def of(cls, program: Program, tokens: int) -> Self:
        assert program.form is not None
        length = program.max_length
        return cls(item_count(-(-tokens // length)) * length, length, program.form)

    @property
    def sequences(self) -> int:
        return self.tokens // self.length

    @property
    def item_words(self) -> int:
        return -(-self.sequences * self.form.bytes // 4)

    def rows(self, value: Value) -> int:
        return self.tokens if value.rows is Rows.TOKENS else self.sequences * value.pixels

    def blank(self, max_length: int) -> Batch:
        items = np.zeros((self.sequences, self.form.size), self.form.dtype)
        return Batch.of_items(items, max_length)

    def _field_sizes(self) -> tuple[int, int, int, int]:
        counts, _, offsets, tiles = super()._field_sizes()
        return counts, 3 * (self.tokens + -self.tokens % 16), offsets + -offsets % 16, tiles


class ItemStager:
    def __init__(self, bucket: ItemBucket, buffer: Ints) -> None:
        self._full, blank = np.zeros(bucket.size, np.int32), bucket.blank(bucket.length)
        stager(bucket, self._full).stage(blank.tokens, blank.offsets, 0)
        self._full[EVERY] = np.iinfo(np.int32).max
        self._fields, self._items = buffer[: bucket.size], buffer[bucket.size :].view(np.uint8)

    def stage(self, batch: Batch) -> int:
        """Returns how many bytes of the buffer it used."""
        assert batch.items is not None
        self._fields[:] = self._full
        self._fields[3], self._fields[LIVE] = batch.pool_from, batch.sequence_count
        _copy(self._items[: batch.items.nbytes], batch.items.reshape(-1).view(np.uint8))
        return self._fields.nbytes + batch.items.nbytes


def _copy(to: NDArray[np.uint8], source: NDArray[np.uint8]) -> None:
    """One thread takes as long over a batch of images as an H100 does to run ResNet-50 on it."""
    step = max(-(-len(source) // _COPIERS), _LEAST_PIECE)
    others = [
        _copiers.submit(np.copyto, to[at : at + step], source[at : at + step])
        for at in range(step, len(source), step)
    ]
    np.copyto(to[:step], source[:step])  # which lets go of the GIL
    for other in others:
        other.result()
