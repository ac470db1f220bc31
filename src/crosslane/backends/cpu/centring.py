"""Rewriting a CNN's first Convs so that bf16 loses less of them.

Early channels are often a large constant and a small signal, and rounding either the pixels or the
weights then costs a share of the constant. So such a value is stored less its response to a flat
input, and the Convs that read it get that back in their bias, in fp32. An image's bytes are stored
as integers, which bf16 holds exactly.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.cpu.convs import is_multiplied
from crosslane.backends.reference.activations import ACTIVATIONS
from crosslane.program import Conv, Feed, Floats, Op, Pooling, Program, Value, WindowPool

# After so many Convs the signal has outgrown the constants, and a flat input says little of it.
_MOST_DEPTH = 10

Zeros = dict[Value, Floats]  # for each channel, the stored number that stands for zero


def to_bf16(x: Floats) -> NDArray[np.uint16]:
    """Of finite numbers."""
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def centred(program: Program) -> tuple[Program, Zeros]:
    """A Conv of the result must pad with its input's zeros, and add its output's at the end."""
    if program.form is None:
        return program, {}
    movable, responses = _movable(program), _responses(program)
    zeros: Zeros = {}
    scales: dict[Value, Floats] = {}  # of what is fed
    ops = []
    for op in program.ops:
        changed = op
        if isinstance(op, Feed):
            scales[op.out] = np.ones_like(op.scale)
            if op.out in movable and program.form.dtype is np.uint8 and (op.scale > 0).all():
                zero = -op.shift / op.scale
                whole = np.clip(np.rint(zero), 0, 255)
                changed = replace(op, scale=scales[op.out], shift=-whole)
                scales[op.out], zeros[op.out] = op.scale, zero - whole
        elif isinstance(op, Conv) and is_multiplied(op):
            changed = _rewritten(op, zeros, scales.get(op.x))
            if op.out in movable and op.out in responses:
                zeros[op.out] = -_rounded(responses[op.out])
        elif isinstance(op, WindowPool) and op.x in zeros:
            zeros[op.out] = zeros[op.x]
        ops.append(changed)
    return replace(program, ops=tuple(ops)), zeros


def _movable(program: Program) -> set[Value]:
    """The values whose readers can all allow for a shift. What is fed may also be scaled."""
    readers: dict[Value, list[Op]] = defaultdict(list)
    movable: set[Value] = set()

    def allows(reader: Op, writer: Op) -> bool:
        is_fed = isinstance(writer, Feed)
        if isinstance(reader, WindowPool):
            return reader.mode is Pooling.MAX and reader.out in movable and not is_fed
        if isinstance(reader, Conv) and is_multiplied(reader):
            return not (is_fed and reader.residual is writer.out)
        return False

    for op in reversed(program.ops):
        if readers[op.out] and all(allows(reader, op) for reader in readers[op.out]):
            movable.add(op.out)
        for value in op.inputs:
            readers[value].append(op)
    return movable


def _responses(program: Program) -> dict[Value, Floats]:
    """A pixel of each early value, far from the edges, when zeros are fed."""
    responses: dict[Value, Floats] = {}
    depths: dict[Value, int] = {}
    for op in program.ops:
        before = max((depths[value] for value in op.inputs), default=0)
        depths[op.out] = before + isinstance(op, Conv)
        if depths[op.out] > _MOST_DEPTH or not all(value in responses for value in op.inputs):
            continue
        if isinstance(op, Feed):
            responses[op.out] = np.zeros_like(op.shift)
        elif isinstance(op, WindowPool):
            responses[op.out] = responses[op.x]
        elif isinstance(op, Conv):
            with np.errstate(all="ignore"):
                y = _times(op, responses[op.x]) + op.bias
                y = ACTIVATIONS[op.activation](y + responses[op.residual] if op.residual else y)
            if (np.abs(y) < 1e30).all():
                responses[op.out] = y.astype(np.float32)
    return responses


def _rewritten(op: Conv, zeros: Zeros, scale: Floats | None) -> Conv:
    if scale is not None:
        by_column = np.repeat(scale.reshape(op.groups, -1), op.out.width // op.groups, axis=0)
        op = replace(op, weight=op.weight * by_column[:, None, None])
    bias = op.bias - _times(op, zeros[op.x]) if op.x in zeros else op.bias
    bias = bias - zeros[op.residual] if op.residual in zeros else bias
    is_stem = scale is not None and op.window.taps > 1 and np.isfinite(op.weight).all()
    return replace(op, bias=bias, weight=_rounded_together(op.weight) if is_stem else op.weight)


def _times(op: Conv, flat: Floats) -> Floats:
    """The sums of `op` where each of its taps is `flat`."""
    summed = op.weight.sum(axis=(1, 2), dtype=np.float64).reshape(op.groups, -1, op.weight.shape[3])
    return np.asarray((summed * flat.reshape(op.groups, 1, -1)).sum(axis=2).ravel(), np.float32)


def _rounded_together(weight: Floats) -> Floats:
    """Neighbouring pixels are alike, so the smallest tap makes up for the rounding of the rest."""
    taps = weight.reshape(len(weight), -1, weight.shape[3])
    rounded, smallest = _rounded(taps), np.abs(taps).argmin(axis=1, keepdims=True)
    lost = (taps - rounded).sum(axis=1, keepdims=True)
    np.put_along_axis(rounded, smallest, np.take_along_axis(rounded, smallest, 1) + lost, 1)
    return rounded.reshape(weight.shape)


def _rounded(x: Floats) -> Floats:
    return (to_bf16(x).astype(np.uint32) << 16).view(np.float32)
