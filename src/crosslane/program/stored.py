"""Large weights: left in their file until a back end packs them, and perhaps quantized."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Format(Enum):
    """How a row is coded: in blocks of so many weights and bytes, laid out as in a GGUF file."""

    F32 = 1, 4
    Q8_0 = 32, 34
    Q4_0 = 32, 18
    Q5_0 = 32, 22
    Q4_K = 256, 144
    Q5_K = 256, 176
    Q6_K = 256, 210

    def __init__(self, block_weights: int, block_bytes: int) -> None:
        self.block_weights, self.block_bytes = block_weights, block_bytes

    def bytes_of(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


@dataclass(frozen=True, eq=False)
class Slab:
    """Rows of one format.

    `read(start, stop)` gives those rows, contiguous: as float32 [rows, width] for F32, and
    otherwise as their blocks, uint8 [rows, format.bytes_of(width)].
    """

    format: Format
    rows: int
    width: int
    read: Callable[[int, int], NDArray[Any]]

    def floats(self, start: int, stop: int) -> Floats:
        rows = self.read(start, stop)
        if self.format is Format.F32:
            return rows
        import gguf

        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[self.format.name]))


@dataclass(frozen=True, eq=False)
class Stored:
    """A matrix, as slabs one under another. Ops that have the same Slab share its memory."""

    slabs: tuple[Slab, ...]

    @classmethod
    def of(cls, array: NDArray[Any], format_: Format = Format.F32) -> Self:
        """From float32 rows, or from their blocks, which are already in memory."""
        array = np.ascontiguousarray(array, np.float32 if format_ is Format.F32 else np.uint8)
        width = array[0].nbytes // format_.block_bytes * format_.block_weights
        return cls((Slab(format_, len(array), width, lambda start, stop: array[start:stop]),))

    @classmethod
    def stacked(cls, *matrices: Self) -> Self:
        return cls(tuple(slab for matrix in matrices for slab in matrix.slabs))

    def __len__(self) -> int:
        return sum(slab.rows for slab in self.slabs)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.slabs[0].width

    @property
    def size(self) -> int:
        return len(self) * self.slabs[0].width

    @property
    def is_quantized(self) -> bool:
        return any(slab.format is not Format.F32 for slab in self.slabs)

    def floats(self) -> Floats:
        parts = [slab.floats(0, slab.rows) for slab in self.slabs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


Weight = Floats | Stored


def floats(weight: Weight) -> Floats:
    return weight.floats() if isinstance(weight, Stored) else weight
