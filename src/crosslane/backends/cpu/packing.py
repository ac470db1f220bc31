"""Handing matrices to native code a few rows at a time, so that no second copy is ever held."""

from itertools import groupby

import numpy as np

from crosslane.backends.cpu import _native
from crosslane.backends.cpu._native import WIDTH_MULTIPLE, PackedWeight, Type
from crosslane.program import Activation, Floats, Format, Slab, Stored, Weight

_WEIGHTS_AT_ONCE = 1 << 19

Run = tuple[Slab, ...]  # neighbours of one format, which one step multiplies


def runs_of(weight: Weight) -> list[Run]:
    stored = weight if isinstance(weight, Stored) else Stored.of(weight)
    return [tuple(run) for _, run in groupby(stored.slabs, lambda slab: slab.format)]


def packed_bytes(run: Run, type_: Type) -> int:
    """To within the padding."""
    format_, weights = run[0].format, sum(slab.rows * slab.width for slab in run)
    return weights * type_.value if format_ is Format.F32 else format_.bytes_of(weights)


def pack(forward: _native.Forward, run: Run, type_: Type) -> PackedWeight:
    """`type_` is for weights that are not quantized."""
    format_, depth = run[0].format, round_up(run[0].width)
    columns = round_up(sum(slab.rows for slab in run))
    packed = forward.reserve_weight(_native.Format[format_.name], type_, columns, depth)
    first, stride = 0, round_up(max(1, _WEIGHTS_AT_ONCE // depth))
    for slab in run:
        for start in range(0, slab.rows, stride):
            rows = slab.read(start, min(start + stride, slab.rows))
            if format_ is Format.F32:
                forward.pack_floats(packed, first + start, pad(pad(rows), 0))
            else:
                forward.pack_blocks(packed, first + start, rows)
        first += slab.rows
    return packed


def pad(array: Floats, axis: int = -1) -> Floats:
    """Zero weights keep the padding columns of every buffer zero."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % WIDTH_MULTIPLE)
    return np.pad(array, padding) if padding[axis][1] else array


def pad_bias(bias: Floats, activation: Activation) -> Floats:
    """Some activations are not zero at zero, but they are far below it."""
    if activation not in (Activation.SIGMOID, Activation.MISH_SLOPE):
        return pad(bias)
    return np.pad(bias, (0, -len(bias) % WIDTH_MULTIPLE), constant_values=-1000)


def round_up(count: int, multiple: int = WIDTH_MULTIPLE) -> int:
    return count + -count % multiple
