"""The operators that work along one row of a value: products, norms and softmax."""

from collections.abc import Sequence

import numpy as np

from crosslane.architectures.graph.pointwise import add, affine
from crosslane.architectures.graph.tensors import MIXES, Data, Tensor, UnsupportedError, ramp
from crosslane.architectures.graph.uses import Use
from crosslane.checkpoints.graph import Array

_NOT_MATRIX = "its weight must be a matrix"
_MOST_FLOOR = 1e-5
_LEAST_EPSILON = 1e-36  # a normal float32, so that a row of zeros stays zeros


def matmul(use: Use) -> Data:
    return _product(use, use.constant(1).T)


def gemm(use: Use) -> Data:
    if use.get("transA"):
        raise UnsupportedError(MIXES)
    weight, beta = use.constant(1), use.get("beta", 1.0)
    y = affine(use, _product(use, weight if use.get("transB") else weight.T), use.get("alpha", 1.0))
    if use.is_data(2):
        return add(use, y, affine(use, use.data(2), beta))
    return y if (bias := use.optional(2)) is None else affine(use, y, 1, beta * bias)


def softmax(use: Use) -> Data:
    axis = use.axis(use.get("axis", -1 if use.opset >= 13 else 1))
    axes = [axis] if use.opset >= 13 else range(axis, len(use.data().shape))
    x = use.writer.along(use.data(), axes).tensor
    return x.of(use.writer.softmax(x.value, log=use.node.op == "LogSoftmax"))


def layer_norm(use: Use) -> Data:
    x = use.data()
    axes = range(use.axis(use.get("axis", -1)), len(x.shape))
    y, bias = normalized(use, x, axes, use.get("epsilon", 1e-5)), use.optional(2)
    return affine(use, y, use.constant(1), 0 if bias is None else bias)


def normalized(use: Use, x: Data, axes: Sequence[int], epsilon: float) -> Tensor:
    x = use.writer.along(x, axes).tensor
    ones = np.ones(x.value.width, np.float32)
    return x.of(use.writer.norm(x.value, ones, np.zeros_like(ones), epsilon))


def lp_norm(use: Use) -> Data:
    if use.get("p", 2) != 2:
        raise UnsupportedError("only p=2 is supported")
    return unit_length(use, use.data(), [use.axis(use.get("axis", -1))], 0)


def unit_length(use: Use, x: Data, axes: Sequence[int], floor: float) -> Tensor:
    """x / hypot(length, floor), which stands for x / max(length, floor) if the floor is small.

    A Norm sums its squares in fp32 on any lane, so fp16 loses neither them nor the floor.
    """
    if not 0 <= floor <= _MOST_FLOOR:
        raise UnsupportedError(f"the eps of a normalize must be from 0 to {_MOST_FLOOR:g}")
    x = use.writer.along(x, axes).tensor
    width = x.value.width
    weight, epsilon = np.full(width, width**-0.5, np.float32), floor**2 / width
    return x.of(use.writer.rms_norm(x.value, weight, max(epsilon, _LEAST_EPSILON)))


def _product(use: Use, weight: Array) -> Tensor:
    """`weight` is [outputs, inputs]."""
    if weight.ndim != 2:
        raise UnsupportedError(_NOT_MATRIX)
    x, pixels, columns = use.writer.along(use.data(), [use.axis(-1)])
    if weight.shape[1] != len(columns):
        raise ValueError(f"its weight takes {weight.shape[1]} features, not {len(columns)}")
    value = use.writer.linear(x.value, weight.take(np.argsort(columns), axis=1))
    return Tensor(pixels[..., None] * value.width + ramp(value.width), value)
