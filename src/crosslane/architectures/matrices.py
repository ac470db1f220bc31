"""Changes to a matrix that are made as its rows are read, so that no whole copy is ever held."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.program import HEAD_MULTIPLE, Floats, Format, Slab, Stored


def rows_of(matrix: Stored, first: int, count: int) -> Stored:
    (slab,) = matrix.slabs

    def read(start: int, stop: int) -> NDArray[Any]:
        return slab.read(first + start, first + stop)

    return Stored((Slab(slab.format, count, slab.width, read),))


class Padding:
    """Widens heads to whole tiles with zeros, which add nothing to any product.

    Each of a head's `parts` is padded by itself. RoPE needs two, since it pairs column i with the
    column half a head on:  a b c d e f  ->  a b c 0 d e f 0
    """

    def __init__(self, head_width: int, parts: int = 1) -> None:
        self.head_width = head_width + -head_width % HEAD_MULTIPLE
        self._own, self._wide = head_width // parts, self.head_width // parts

    def last_axis(self, array: NDArray[Any]) -> Floats:
        if self._own == self._wide:
            return np.asarray(array, np.float32)
        *outer, size = array.shape
        padded = np.zeros((*outer, size // self._own, self._wide), np.float32)
        padded[..., : self._own] = array.reshape(*outer, size // self._own, self._own)
        return padded.reshape(*outer, self._widened(size))

    def rows(self, matrix: Stored) -> Stored:
        """The format stays, because a block of zero bytes is zeros in each."""
        if self._own == self._wide:
            return matrix
        (slab,) = matrix.slabs

        def read(start: int, stop: int) -> NDArray[Any]:
            first, last = start // self._wide, -(-stop // self._wide)
            own = slab.read(first * self._own, last * self._own)
            padded = np.zeros((last - first, self._wide, own.shape[1]), own.dtype)
            padded[:, : self._own] = own.reshape(last - first, self._own, own.shape[1])
            return padded.reshape(-1, own.shape[1])[start - first * self._wide :][: stop - start]

        return Stored((Slab(slab.format, self._widened(slab.rows), slab.width, read),))

    def columns(self, matrix: Stored) -> Stored:
        """This breaks blocks apart, so a quantized matrix is dequantized."""
        if self._own == self._wide:
            return matrix
        (slab,) = matrix.slabs

        def read(start: int, stop: int) -> Floats:
            return self.last_axis(slab.floats(start, stop))

        return Stored((Slab(Format.F32, slab.rows, self._widened(slab.width), read),))

    def _widened(self, size: int) -> int:
        return size // self._own * self._wide
