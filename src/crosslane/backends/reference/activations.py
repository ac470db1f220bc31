"""Each activation in plain NumPy."""

import math
from collections.abc import Callable

import numpy as np

from crosslane.program import Activation, Floats

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x)))


def _tanh_softplus(x: Floats) -> Floats:
    return np.asarray(np.tanh(np.logaddexp(x, 0)))


def _mish_slope(x: Floats) -> Floats:
    t = _tanh_softplus(x)
    return np.asarray(t + x * _sigmoid(x) * (1 - t * t))


ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    Activation.NONE: lambda x: x,
    Activation.GELU: lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ),
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.SILU: lambda x: x / (1 + np.exp(-x)),
    Activation.TANH: np.tanh,
    Activation.SIGMOID: _sigmoid,
    Activation.RELU6: lambda x: np.clip(x, 0, 6),
    Activation.HARD_SWISH: lambda x: np.asarray(x * np.clip(x + 3, 0, 6) / 6, np.float32),
    Activation.MISH: lambda x: x * _tanh_softplus(x),
    Activation.MISH_SLOPE: _mish_slope,
}
