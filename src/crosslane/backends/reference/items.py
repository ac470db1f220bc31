"""Each op on items in plain NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from crosslane.backends.reference.activations import ACTIVATIONS
from crosslane.program import (
    Batch,
    Conv,
    Feed,
    Flatten,
    Floats,
    ItemOp,
    Join,
    Patches,
    Pooling,
    Scale,
    Softmax,
    Value,
    Window,
    WindowPool,
)


def evaluate_item_op(op: ItemOp, values: dict[Value, Floats], batch: Batch) -> Floats:
    count = batch.sequence_count
    # Each is [items, height, width, channels].
    grids = {value: values[value].reshape(count, *value.grid, -1) for value in op.inputs}
    return _evaluate(op, grids, batch).reshape(-1, op.out.width)


def _evaluate(op: ItemOp, grids: dict[Value, Floats], batch: Batch) -> Floats:
    count, width = batch.sequence_count, op.out.width
    match op:
        case Feed():
            assert batch.items is not None
            x = batch.items[:, op.offset : op.offset + op.out.pixels * width].astype(np.float32)
            x = x.reshape(count, width, -1).swapaxes(1, 2) if op.planar else x.reshape(-1, width)
            return x * op.scale + op.shift
        case Conv():
            y = _convolve(op, grids[op.x]) + op.bias
            return ACTIVATIONS[op.activation](y if op.residual is None else y + grids[op.residual])
        case WindowPool() if op.mode is Pooling.MAX:
            return np.asarray(_taps(grids[op.x], op.window, -np.inf).max(axis=(3, 4)))
        case WindowPool():
            inside = _taps(np.ones_like(grids[op.x]), op.window, op.counts_padding)
            sums = _taps(grids[op.x], op.window, 0).sum(axis=(3, 4), dtype=np.float64)
            return np.asarray(sums / inside.sum(axis=(3, 4)), np.float32)
        case Scale():
            y = grids[op.x] * op.scale + op.shift
            y = ACTIVATIONS[op.activation](y if op.residual is None else y + grids[op.residual])
            return y if op.gate is None else y * grids[op.gate]
        case Softmax():
            x = grids[op.x] - grids[op.x].max(axis=3, keepdims=True)
            x -= np.log(np.exp(x).sum(axis=3, keepdims=True))
            return np.asarray(x if op.log else np.exp(x))
        case Join():
            return np.concatenate([grids[part] for part in op.parts], axis=3)
        case Flatten():
            return grids[op.x]
        case Patches():
            tokens = np.tile(op.table, (count, 1, 1))
            tokens[:, -op.x.pixels :] += grids[op.x].reshape(count, -1, width)
            return tokens


def _taps(x: Floats, window: Window, padding: float) -> Floats:
    """[items, height, width, the window's height, its width, channels]"""
    top, left, bottom, right = window.padding
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=padding)
    (down, across), (tall, wide) = window.stride, window.dilation
    reach = (window.size[0] - 1) * tall + 1, (window.size[1] - 1) * wide + 1
    views = sliding_window_view(x, reach, axis=(1, 2))[:, ::down, ::across, :, ::tall, ::wide]
    return np.moveaxis(views, 3, 5)


def _convolve(op: Conv, x: Floats) -> Floats:
    taps = _taps(x, op.window, 0)
    pairs = zip(np.split(taps, op.groups, axis=5), np.split(op.weight, op.groups), strict=True)
    return np.concatenate([np.tensordot(a, b, ((3, 4, 5), (1, 2, 3))) for a, b in pairs], axis=3)
