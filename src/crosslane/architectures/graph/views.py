"""The operators that rearrange numbers."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from crosslane.architectures.graph.tensors import MIXES, Data, Given, Tensor, UnsupportedError
from crosslane.architectures.graph.uses import BY_BATCH, Use, at_batch, at_trial, within

_Shape = tuple[int, ...]

TRAINING = "it is in training mode"
NOT_FLOAT = "only float32 is computed"


def identity(use: Use) -> Data:
    return use.data()


def dropout(use: Use) -> Data:
    if use.setting("training_mode", 2) and use.setting("ratio", 1, 0.5):
        raise UnsupportedError(TRAINING)
    return use.data()


def cast(use: Use) -> Data:
    if use.get("to") != TensorProto.FLOAT:
        raise UnsupportedError(NOT_FLOAT)
    return use.data()


def transpose(use: Use) -> Data:
    x = use.data()
    order = use.get("perm", range(len(x.shape))[::-1])
    places = x.places.transpose(order)
    if order[0] != 0:
        raise UnsupportedError("it moves the batch from the first axis")
    return x.viewed(places)


def reshape(use: Use) -> Data:
    target = use.inputs[1]
    if target is None or isinstance(target, Given | Tensor):
        raise UnsupportedError("its input 1 must be a constant")

    def change(shape: _Shape, trial: int) -> _Shape:
        sizes = at_trial(target, trial).tolist()
        if not use.get("allowzero"):
            sizes = [size or shape[axis] for axis, size in enumerate(sizes)]
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
        return tuple(sizes)

    return _reshaped(use, change)


def flatten(use: Use) -> Data:
    axis = use.get("axis", 1)
    if abs(axis) > len(use.data().shape):
        raise ValueError(f"there is no axis {axis}")
    return _reshaped(use, lambda shape, _: (math.prod(shape[:axis]), math.prod(shape[axis:])))


def squeeze(use: Use) -> Data:
    axes = use.setting("axes", 1)

    def change(shape: _Shape, _trial: int) -> _Shape:
        ones = [axis for axis, size in enumerate(shape) if size == 1]
        gone = ones if axes is None else [within(axis, len(shape)) for axis in axes]
        return tuple(size for axis, size in enumerate(shape) if axis not in gone)

    return _reshaped(use, change)


def unsqueeze(use: Use) -> Data:
    axes = np.ravel(use.setting("axes", 1)).tolist()

    def change(shape: _Shape, _trial: int) -> _Shape:
        sizes = list(shape)
        for axis in sorted(within(axis, len(shape) + len(axes)) for axis in axes):
            sizes.insert(axis, 1)
        return tuple(sizes)

    return _reshaped(use, change)


def concat(use: Use) -> Data:
    axis = use.axis(use.get("axis"))
    parts = [use.settled(index, axis) for index in range(len(use.inputs))]
    value, places = use.writer.side_by_side(parts)
    return Tensor(np.concatenate(places, axis), value)


def _reshaped(use: Use, change: Callable[[_Shape, int], _Shape]) -> Data:
    """At every size of batch, each sample must get whole rows of axis 0, and the same shape."""
    x, shapes = use.data(), set()
    for trial, batch in enumerate(use.batches):
        shape = change(at_batch(x, batch), trial)
        if math.prod(shape) != batch * x.places.size or min(shape, default=1) < 1:
            if len(use.batches) > 1:
                raise UnsupportedError(f"its shape {list(shape)} does not fit a batch of {batch}")
            raise ValueError(f"{list(at_batch(x, batch))} cannot become {list(shape)}")
        if not shape or shape[0] % batch:
            raise UnsupportedError(MIXES)
        shapes.add((shape[0] // batch, *shape[1:]))
    if len(shapes) > 1:
        raise UnsupportedError(BY_BATCH)
    return x.viewed(x.places.reshape(shapes.pop()))
