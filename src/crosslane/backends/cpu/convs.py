"""A Conv as a matrix multiply: which channels each column reads, and its weights in that order."""

from dataclasses import dataclass, replace

import numpy as np

from crosslane.backends.cpu._native import LINE, WIDTH_MULTIPLE, Type
from crosslane.backends.cpu.packing import round_up
from crosslane.program import Activation, Conv, Floats, Op, Program

# Whole lines are gathered much faster than loose bytes, which is worth some zeros in the weights.
_MOST_PADDING = 1.25
# Any deeper, and two fp32 panels, the next two and the gathered rows do not fit in L2.
_DEEPEST = 1280


def is_depthwise(op: Conv) -> bool:
    return 1 < op.groups == op.x.width == op.out.width


def is_multiplied(op: Op) -> bool:
    return isinstance(op, Conv) and not is_depthwise(op)


def in_shallow_parts(program: Program) -> Program:
    """For fp32. A deep Conv becomes one for each row of its window, each adding to the last."""
    ops: list[Op] = []
    for op in program.ops:
        if not (isinstance(op, Conv) and op.weight[0].size > _DEEPEST and min(op.window.size) > 1):
            ops.append(op)
            continue
        (height, width), (top, left, bottom, right) = op.window.size, op.window.padding
        so_far, apart = op.residual, op.window.dilation[0]
        for row in range(height):
            padding = top - row * apart, left, bottom - (height - 1 - row) * apart, right
            window = replace(op.window, size=(1, width), padding=padding)
            part = replace(op, weight=op.weight[:, row : row + 1], window=window, residual=so_far)
            if row < height - 1:
                so_far, bias = op.out.alike(), np.zeros_like(op.bias)
                part = replace(part, out=so_far, bias=bias, activation=Activation.NONE)
            ops.append(part)
    return replace(program, ops=tuple(ops))


@dataclass(frozen=True)
class Bundles:
    """Bundle i is `columns` of the result. Each of its taps reads `span` channels from `starts[i]`.

    Groups that are narrower than a panel share a bundle, with zeros where they do not meet.
    """

    columns: int
    starts: list[int]
    span: int
    in_lines: bool


def bundles_of(op: Conv, type_: Type, may_pad: bool) -> Bundles:
    width, depth = op.out.width // op.groups, op.x.width // op.groups
    columns = round_up(width) if op.groups == 1 or width % WIDTH_MULTIPLE == 0 else WIDTH_MULTIPLE
    firsts = np.arange(0, op.out.width, columns)
    lasts = np.minimum(firsts + columns, op.out.width) - 1
    starts, ends = firsts // width * depth, (lasts // width + 1) * depth
    span = int((ends - starts).max())

    line = WIDTH_MULTIPLE if op.window.taps == 1 else LINE // type_.value
    aligned = starts - starts % line
    padded = round_up(int((ends - aligned).max()), line)
    if may_pad and (op.window.taps == 1 or padded <= _MOST_PADDING * span):
        starts = np.minimum(aligned, round_up(op.x.width) - padded)
        return Bundles(columns, starts.tolist(), padded, True)
    return Bundles(columns, np.minimum(starts, op.x.width - span).tolist(), span, False)


def matrix_of(op: Conv, bundles: Bundles) -> Floats:
    """[out.width, taps * span]"""
    width, taps, depth = op.out.width, op.window.taps, op.weight.shape[-1]
    if bundles.span == depth:
        return op.weight.reshape(width, -1)
    columns = np.arange(width)
    starts = np.take(bundles.starts, columns // bundles.columns)
    channels = (columns // (width // op.groups) * depth - starts)[:, None] + np.arange(depth)
    matrix = np.zeros((width, taps, bundles.span), np.float32)
    np.put_along_axis(matrix, channels[:, None], op.weight.reshape(width, taps, depth), axis=2)
    return matrix.reshape(width, -1)
