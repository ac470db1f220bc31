"""Each activation: as the kernels apply it to fp32 registers, and in PyTorch, to check them by."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from crosslane.program import Activation


def _mish_slope(x: Tensor) -> Tensor:
    t = functional.softplus(x).tanh()
    return t + x * x.sigmoid() * (1 - t * t)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.SILU: functional.silu,
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU6: functional.relu6,
    Activation.HARD_SWISH: functional.hardswish,
    Activation.MISH: functional.mish,
    Activation.MISH_SLOPE: _mish_slope,
}


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, EXACT: tl.constexpr):
    if ACTIVATION == "GELU":
        if EXACT:
            x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
        else:
            # max(x, 0) - |x| Phi(-|x|), with a cubic for log2 Phi, is within 1e-4.
            a = tl.abs(x)
            tail = tl.exp2(((-0.0276290885 * a - 0.488260612) * a - 1.1409164) * a - 1)
            x = tl.maximum(x, 0.0) - a * tail
    elif ACTIVATION == "GELU_TANH":
        x = x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif ACTIVATION == "RELU":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "SILU":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "TANH":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == "SIGMOID":
        x = tl.sigmoid(x)
    elif ACTIVATION == "RELU6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif ACTIVATION == "HARD_SWISH":
        x = x * tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
    elif ACTIVATION == "MISH" or ACTIVATION == "MISH_SLOPE":
        # tanh(softplus(x)) is w / (w + 2), which takes one exponential. It is 1 well before 20.
        c = tl.where(x > 20, 20.0, x)
        e = tl.exp(c)
        w = e * (e + 2)
        r = 1 / (w + 2)
        x = x * (w * r) if ACTIVATION == "MISH" else w * r + c * r * (4 * e * (e + 1) * r)
    return x
