"""Arithmetic and activations. Each becomes Scale ops, most of which are later fused away."""

import math

import numpy as np

from crosslane.architectures.graph.tensors import (
    LAYOUT,
    Data,
    Given,
    Tensor,
    UnsupportedError,
    Writer,
    axes_last,
)
from crosslane.architectures.graph.uses import Use
from crosslane.architectures.graph.views import TRAINING
from crosslane.checkpoints.graph import Array
from crosslane.program import Activation, Floats, Rows, Value

ACTIVATIONS = {
    "Relu": Activation.RELU,
    "Sigmoid": Activation.SIGMOID,
    "Tanh": Activation.TANH,
    "HardSwish": Activation.HARD_SWISH,
    "Mish": Activation.MISH,
}

_BROADCAST = "it broadcasts a tensor that is not a constant or a gate for each channel"
_NO_BOUND = 1e30  # exporters write the largest float for none


def activation(use: Use) -> Data:
    return affine(use, use.data(), activation=ACTIVATIONS[use.node.op])


def gelu(use: Use) -> Data:
    kinds = {"none": Activation.GELU, "tanh": Activation.GELU_TANH}
    return affine(use, use.data(), activation=kinds[use.get("approximate", "none")])


def swish(use: Use) -> Data:
    if (alpha := use.get("alpha", 1.0)) == 0:
        return affine(use, use.data(), 0.5)
    return affine(use, affine(use, use.data(), alpha, activation=Activation.SILU), 1 / alpha)


def hard_sigmoid(use: Use) -> Data:
    alpha, beta = use.get("alpha", 0.2), use.get("beta", 0.5)
    return affine(use, affine(use, use.data(), 6 * alpha, 6 * beta, Activation.RELU6), 1 / 6)


def leaky_relu(use: Use) -> Data:
    """x + relu(-x) * (1 - slope)"""
    slope = use.constant(1) if use.node.op == "PRelu" else use.get("alpha", 0.01)
    x = use.settled()
    below = affine(use, x, -1, activation=Activation.RELU)
    return add(use, affine(use, below, 1 - slope), x)


def clip(use: Use) -> Data:
    """From the bound nearest to 0, or from 0 both ways, so that a far bound costs no precision."""
    low = np.asarray(use.setting("min", 1, -math.inf)).item()
    high = np.asarray(use.setting("max", 2, math.inf)).item()
    x = use.settled()

    def part(start: float, end: float) -> Tensor:
        is_open = abs(end) >= _NO_BOUND
        step = math.copysign(1, end) if is_open else (end - start) / 6
        kind = Activation.RELU if is_open else Activation.RELU6
        return affine(use, affine(use, x, 1 / step, -start / step, kind), step, start)

    if low >= high:
        return affine(use, x, 0, high)
    if low >= 0 or high <= 0:
        return part(low, high) if low >= 0 else part(high, low)
    return x if min(-low, high) >= _NO_BOUND else add(use, part(0, low), part(0, high))


def batch_norm(use: Use) -> Data:
    if use.get("training_mode") or any(use.node.outputs[1:]):
        raise UnsupportedError(TRAINING)
    x = use.data()
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    weight, bias, mean, variance = (
        use.constant(index).astype(np.float64).reshape(shape) for index in range(1, 5)
    )
    scale = weight / np.sqrt(variance + use.get("epsilon", 1e-5))
    return affine(use, x, scale, bias - mean * scale)


def negate(use: Use) -> Data:
    return affine(use, use.data(), -1)


def add_or_subtract(use: Use) -> Data:
    sign = -1 if use.node.op == "Sub" else 1
    if not use.is_data(0):
        return affine(use, use.data(1), sign, use.constant(0))
    if not use.is_data(1):
        return affine(use, use.data(0), 1, sign * use.constant(1))
    return add(use, use.data(0), use.data(1), sign)


def divide(use: Use) -> Data:
    scale = 1 / use.constant(1).astype(np.float64)
    return affine(use, use.data(), scale)


def multiply(use: Use) -> Data:
    if not (use.is_data(0) and use.is_data(1)):
        index = int(use.is_data(1))
        return affine(use, use.data(index), use.constant(1 - index))
    x, gate = sorted((use.data(0), use.data(1)), key=lambda each: -each.places.size)
    if x.shape == gate.shape:
        x, gate = _paired(use, x, gate)
    else:
        x, gate = _gated(use.writer, x, gate)
    return x.of(use.writer.scale(x.value, gate=gate.value))


def add(use: Use, a: Data, b: Data, sign: int = 1) -> Tensor:
    """a + sign * b"""
    a, b = _paired(use, a, b)
    signs = np.full(b.value.width, sign, np.float32)
    return b.of(use.writer.scale(b.value, signs, residual=a.value))


def affine(
    use: Use,
    x: Data,
    scale: Array | float = 1,
    shift: Array | float = 0,
    activation: Activation = Activation.NONE,
) -> Tensor:
    """The constants are broadcast to `x`, by ONNX's rules."""
    rank, shape = len(x.shape), np.broadcast_shapes(np.shape(scale), np.shape(shift))
    if len(shape) > rank or (len(shape) == rank and shape[0] != 1):
        raise UnsupportedError("its constant differs for each sample of a batch")
    if np.broadcast_shapes(shape, x.shape) != x.shape:
        raise UnsupportedError(_BROADCAST)
    varied = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    x = use.writer.settled(x, (use.wanted or next(iter(varied), 1)) % rank)
    stored = [_stored(x, constant) for constant in (scale, shift)]
    if not all(len(each) == 1 for each in stored):
        x = use.writer.flat(x)
        stored = [_stored(x, constant) for constant in (scale, shift)]
    (scales,), (shifts,) = stored
    if activation is Activation.NONE and (scales == 1).all() and not shifts.any():
        return x
    return x.of(use.writer.scale(x.value, scales, shifts, activation))


def _stored(x: Tensor, constant: Array | float) -> Floats:
    """As [pixels, channels], or as one row if they are all the same."""
    if np.size(constant) == 1:
        return np.full((1, x.value.width), np.ravel(constant)[0], np.float32)
    numbers = np.empty(x.places.size, np.float32)
    numbers[x.places] = constant
    rows = numbers.reshape(-1, x.value.width)
    return rows[:1].copy() if (rows.view(np.int32) == rows[0].view(np.int32)).all() else rows


def _paired(use: Use, a: Data, b: Data) -> tuple[Tensor, Tensor]:
    """Both in one layout."""
    if a.shape != b.shape:
        raise UnsupportedError(_BROADCAST)
    if isinstance(a, Given) and isinstance(b, Tensor):
        return _paired(use, b, a)[::-1]
    writer = use.writer
    first = writer.settled(a, (use.wanted or 1) % len(a.shape))
    if (second := writer.like(b, first)) is None:
        first = writer.flat(first)
        if (second := writer.like(b, first)) is None:
            raise UnsupportedError(LAYOUT)
    return first, second


def _gated(writer: Writer, x: Data, gate: Data) -> tuple[Tensor, Tensor]:
    """As in squeeze-and-excite: the gate has one number for each channel."""
    alike = len(x.shape) == len(gate.shape) and x.shape[0] == gate.shape[0] == 1
    if not alike or np.broadcast_shapes(x.shape, gate.shape) != x.shape:
        raise UnsupportedError(_BROADCAST)
    axes = [axis for axis, size in enumerate(gate.shape) if size > 1]
    if isinstance(x, Tensor) and x.value.width != axes_last(x.places, axes).shape[-1]:
        raise UnsupportedError(_BROADCAST)
    x, _, columns = writer.along(x, axes)
    model = Tensor(columns.reshape(gate.shape), Value(Rows.PIXELS, len(columns)))
    if (laid := writer.like(gate, model)) is None:
        raise UnsupportedError(LAYOUT)
    return x, laid
