"""Slabs on a device. Each is uploaded once, so a tied table is held once."""

from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.repacking import PLANES, repack
from crosslane.backends.sycl.memory import Block, Held
from crosslane.backends.sycl.steps import Given
from crosslane.program import Format, Slab

_PANEL = 16  # rows, as in native/sycl/kernels/blocks.hpp
_PIECE = 2**22  # weights that are repacked at once


def dense(held: Held, key: Hashable, slab: Slab, dtype: type[np.floating[Any]]) -> Block:
    """[width, rows]"""
    return held.upload(
        (key, "transposed", np.dtype(dtype)),
        lambda: slab.read(0, slab.rows).T.astype(dtype, order="C"),
    )


def quantized(held: Held, slab: Slab) -> dict[str, Given]:
    """The arguments of a kernel that reads its blocks."""
    planes = cache(partial(_in_panels, slab))
    arguments: dict[str, Given] = {"high": None, "subscales": None}
    for name in PLANES[slab.format]:
        arguments[name] = held.upload((slab, name), partial(lambda name: planes()[name], name))
    bits = int(slab.format.name[1])
    return arguments | {"rows": slab.rows, "depth": slab.width, "bits": bits}


def device_bytes(slab: Slab, dense_bytes: int) -> int:
    """`dense_bytes` is the size of a weight that is not quantized."""
    if slab.format is Format.F32:
        return slab.rows * slab.width * dense_bytes
    planes = PLANES[slab.format].values()
    row = sum(slab.width // weights * np.dtype(dtype).itemsize for dtype, weights in planes)
    return (slab.rows + -slab.rows % _PANEL) * row


def _in_panels(slab: Slab) -> dict[str, NDArray[Any]]:
    """Each plane as [panels, elements, _PANEL]. Rows of zeros fill the last panel."""
    planes: dict[str, NDArray[Any]] = {}
    step = _PANEL * max(1, _PIECE // slab.width // _PANEL)
    for start in range(0, slab.rows, step):
        rows = slab.read(start, min(start + step, slab.rows))
        rows = np.pad(rows, [(0, -len(rows) % _PANEL), (0, 0)])
        for name, plane in repack(slab.format, rows).items():
            word = np.dtype("u2" if name == "subscales" else "u4")
            read_as = plane.dtype if name == "scales" else word
            piece = plane.reshape(len(rows) // _PANEL, _PANEL, -1).view(read_as).swapaxes(1, 2)
            if start == 0:
                planes[name] = np.empty((-(-slab.rows // _PANEL), *piece.shape[1:]), piece.dtype)
            planes[name][start // _PANEL :][: len(piece)] = piece
    return planes
