"""A Program's large weights on a device. They are read, repacked and sent a piece at a time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import torch

from crosslane.backends.cuda.kernels.matrix import Matrix
from crosslane.backends.cuda.memory import Block, aligned
from crosslane.backends.repacking import PLANES, repack
from crosslane.program import Format, Slab, Stored, Value

_PIECE = 2**22  # weights


@dataclass(frozen=True)
class Run:
    """Neighbouring slabs of one format. They become one Matrix, and so take one launch."""

    slabs: tuple[Slab, ...]
    dtype: torch.dtype | None  # of weights that are not quantized

    @property
    def device_bytes(self) -> int:
        planes = self._planes().values()
        return sum(aligned(rows * width * dtype.itemsize) for rows, width, dtype in planes)

    def upload(self, block: Block) -> Matrix:
        planes = {
            name: block.take(rows * width, dtype).view(rows, width)
            for name, (rows, width, dtype) in self._planes().items()
        }
        format_, width = self.slabs[0].format, self.slabs[0].width
        at, step = 0, max(1, _PIECE // width)
        for slab in self.slabs:
            for start in range(0, slab.rows, step):
                rows = slab.read(start, min(start + step, slab.rows))
                pieces = {"low": rows} if format_ is Format.F32 else repack(format_, rows)
                for name, plane in planes.items():
                    piece = torch.tensor(pieces[name], dtype=plane.dtype, device="cpu")
                    plane[at : at + len(rows)].copy_(piece)
                at += len(rows)
        return Matrix(format_, width, **planes)

    def _planes(self) -> dict[str, tuple[int, int, torch.dtype]]:
        rows, width = Stored(self.slabs).shape
        if self.dtype is not None:
            return {"low": (rows, width, self.dtype)}
        return {
            name: (rows, width // weights, getattr(torch, dtype))
            for name, (dtype, weights) in PLANES[self.slabs[0].format].items()
        }


def runs_of(weights: Mapping[Value, tuple[Stored, torch.dtype]]) -> dict[Value, list[Run]]:
    """A slab that is used twice is a Run of its own, and equal Runs are uploaded once."""
    uses = Counter(slab for stored, _ in weights.values() for slab in stored.slabs)

    def runs(stored: Stored, dtype: torch.dtype) -> list[Run]:
        found = []
        for (format_, shared), group in groupby(stored.slabs, lambda s: (s.format, uses[s] > 1)):
            slabs = tuple(group)
            together = [(slab,) for slab in slabs] if shared else [slabs]
            found += [Run(each, dtype if format_ is Format.F32 else None) for each in together]
        return found

    return {value: runs(*weight) for value, weight in weights.items()}
