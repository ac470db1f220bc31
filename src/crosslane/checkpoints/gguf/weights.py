"""A GGUF file's tensors, under Transformers' names and in its order of rows."""

import logging
import zlib
from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from crosslane.checkpoints.gguf.file import File
from crosslane.checkpoints.gguf.header import Tensor
from crosslane.checkpoints.gguf.layouts import Layout, check_shape
from crosslane.checkpoints.weights import Weights
from crosslane.program import Floats, Format, Slab, Stored

_FLOATS = ("F32", "F16", "BF16")
_SUMMED_AT_ONCE = 2**20  # bytes


class GgufWeights(Weights):
    def __init__(self, file: File, layout: Layout) -> None:
        self._file, self._layout = file, layout
        self._asked: set[str] = set()
        self._slabs: dict[str, Slab] = {}

    def __contains__(self, name: str) -> bool:
        return self._layout.names.get(name) in self._file.tensors

    def read(self, name: str, *shape: int) -> Floats:
        tensor = self._tensor(name, shape)
        if len(shape) == 1 and (head := self._layout.interleaved.get(tensor.name)):
            return _floats(tensor, self._file.rows(tensor, 0, 1)).take(_order(0, shape[0], head))
        return self._floats(tensor, 0, tensor.rows).reshape(shape)

    def matrix(self, name: str, rows: int, width: int) -> Stored:
        tensor = self._tensor(name, (rows, width))
        format_ = Format.__members__.get(tensor.type.name, Format.F32)
        read = self._floats if format_ is Format.F32 else self._blocks
        slab = Slab(format_, rows, width, partial(read, tensor))
        return Stored((self._slabs.setdefault(name, slab),))

    def checksums(self) -> bytes:
        sums = []
        for tensor in map(self._file.tensor, sorted(self._asked)):
            total = 0
            for start in range(tensor.start, tensor.stop, _SUMMED_AT_ONCE):
                piece = self._file.read(start, min(start + _SUMMED_AT_ONCE, tensor.stop))
                total = zlib.crc32(piece.data, total)
            sums.append(total.to_bytes(4, "little"))
        return b"".join(sums)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = check_shape(self._file, self._layout.names.get(name, name), *shape)
        self._asked.add(tensor.name)
        return tensor

    def _floats(self, tensor: Tensor, start: int, stop: int) -> Floats:
        return _floats(tensor, self._blocks(tensor, start, stop))

    def _blocks(self, tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        """A block lies within a row, so rows change places without being decoded."""
        stop = min(stop, tensor.rows)
        if not (head := self._layout.interleaved.get(tensor.name)):
            return self._file.rows(tensor, start, stop)
        first, last = start // head * head, -(-stop // head) * head
        return self._file.rows(tensor, first, last)[_order(start, stop, head) - first]


def note_dequantized(file: File) -> None:
    """Refuse the types that cannot be read, and say once which will not stay as they are."""
    kept = (*_FLOATS, *Format.__members__)
    others = sorted({each.type for each in file.tensors.values() if each.type.name not in kept})
    for type_ in others:
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8), type_)
        except NotImplementedError:
            raise file.unsupported(f"the type {type_.name}", "Q8_0, Q4_0 or Q4_K_M") from None
    if others:
        logging.getLogger("crosslane").warning(
            "%s has weights in %s, which are dequantized on load and take more memory than in "
            "the file; only %s stay quantized",
            file.path,
            ", ".join(type_.name for type_ in others),
            ", ".join(each.name for each in Format if each is not Format.F32),
        )


def _floats(tensor: Tensor, blocks: NDArray[np.uint8]) -> Floats:
    if tensor.type == GGMLQuantizationType.BF16:  # the upper half of a float32
        return np.left_shift(blocks.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return np.asarray(gguf.dequantize(blocks, tensor.type), np.float32)


def _order(start: int, stop: int, head: int) -> NDArray[np.intp]:
    """Where the file has each of these rows.

    Transformers rotates row i of a head with row i + head / 2. llama.cpp's converter moves those
    two to 2i and 2i + 1.
    """
    rows = np.arange(start, stop)
    half, pair = np.divmod(rows % head, head // 2)
    return np.asarray(rows // head * head + 2 * pair + half)
