"""For each op: check its arguments, and make its result, unfilled.

These are also the ops' fake kernels, so a traced op has the real one's strides and errors.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crosslane.errors import InputError
from crosslane.program import Activation

ACTIVATIONS = {
    None if each is Activation.NONE else each.name.lower(): each
    for each in Activation
    if each is not Activation.MISH_SLOPE
}
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_HEAD = 256
_LARGEST = 1 << 30
_MOST_STEP = 1 << 15  # of a window's stride, padding or dilation


class _Check:
    def __init__(self, op: str, x: Tensor) -> None:
        self._op, self._x = op, x
        if x.dtype not in _TYPES:
            raise self.error(f"the input is {x.dtype}; convert it to float32, bfloat16 or float16")
        if not (x.is_cpu or x.is_cuda or x.is_meta):
            raise self.error(f"the input is on {x.device}; move it to the CPU or a CUDA device")
        self.tensor("the input", x)

    def error(self, message: str) -> InputError:
        return InputError(f"{self._op}: {message}")

    def tensor(self, name: str, tensor: Tensor, *types: torch.dtype) -> None:
        x, types = self._x, types or (self._x.dtype,)
        if tensor.device != x.device:
            raise self.error(f"{name} is on {tensor.device}; move it to the input's {x.device}")
        if tensor.dtype not in types:
            allowed = " or ".join(map(str, dict.fromkeys(types)))
            raise self.error(f"{name} is {tensor.dtype}; convert it to {allowed}")
        if tensor.layout is not torch.strided:
            raise self.error(f"{name} is {tensor.layout}; make it dense")

    def vector(self, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
        if tensor is not None:
            self.tensor(name, tensor, self._x.dtype, torch.float32)
            if tuple(tensor.shape) != tuple(shape):
                raise self.error(f"{name} has shape {list(tensor.shape)}; it needs {list(shape)}")

    def spreads(
        self, name: str, tensor: Tensor | None, shape: Sequence[int], *types: torch.dtype
    ) -> None:
        if tensor is None:
            return
        self.tensor(name, tensor, *types)
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.ndim > len(shape) or any(has != needs and has != 1 for has, needs in pairs):
            raise self.error(
                f"{name} has shape {list(tensor.shape)}; it must broadcast to {list(shape)}"
            )

    def activation(self, name: str | None) -> None:
        if name not in ACTIVATIONS:
            known = ", ".join(map(repr, ACTIVATIONS))
            raise self.error(f"there is no activation {name!r}; use one of {known}")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
) -> Tensor:
    check = _Check("linear", x)
    check.tensor("weight", weight)
    if x.ndim == 0 or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise check.error(
            f"the input has shape {list(x.shape)} and weight {list(weight.shape)}; they need "
            "[..., in] and [out, in]"
        )
    shape = (*x.shape[:-1], *weight.shape[:-1])
    check.spreads("bias", bias, weight.shape[:-1], x.dtype, torch.float32)
    check.spreads("residual", residual, shape)
    check.activation(activation)
    return x.new_empty(shape)


def attention(
    qkv: Tensor,
    offsets: Tensor,
    heads: int,
    kv_heads: int,
    scale: float | None,
    causal: bool,
    window: int | None,
) -> Tensor:
    check = _Check("attention", qkv)
    check.tensor("offsets", offsets, torch.int32, torch.int64)
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise check.error(f"heads ({heads}) must be a positive multiple of kv_heads ({kv_heads})")
    parts = heads + 2 * kv_heads
    if qkv.ndim != 2 or qkv.shape[1] % parts or not 1 <= qkv.shape[1] // parts <= _WIDEST_HEAD:
        raise check.error(
            f"qkv has shape {list(qkv.shape)}; it needs [tokens, {parts} * head width], with a "
            f"head width from 1 to {_WIDEST_HEAD}"
        )
    if offsets.ndim != 1 or (offsets.shape[0] < 2 and qkv.shape[0] > 0):
        raise check.error(f"offsets has shape {list(offsets.shape)}; it needs [sequences + 1]")
    if scale is not None and not 1e-20 < scale < 1e20:
        raise check.error(f"scale is {scale}; it must be between 1e-20 and 1e20")
    if window is not None and window < 0:
        raise check.error(f"window is {window}; it must be at least 0, or None for no limit")
    return qkv.new_empty((qkv.shape[0], qkv.shape[1] // parts * heads))


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None,
) -> Tensor:
    """`padding` is top, left, bottom and right."""
    check = _Check("conv2d", x)
    check.tensor("weight", weight)
    shaped = x.ndim in (3, 4) and weight.ndim == 4 and weight.numel() > 0 and groups > 0
    if not shaped or x.shape[-3] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise check.error(
            f"the input has shape {list(x.shape)} and weight {list(weight.shape)}; they need "
            f"[batch, in, height, width] and [out, in / groups, height, width], where groups "
            f"({groups}) divides in and out"
        )
    steps = (("stride", stride, 2, 1), ("padding", padding, 4, 0), ("dilation", dilation, 2, 1))
    for name, sizes, count, least in steps:
        if len(sizes) != count or not all(least <= size <= _MOST_STEP for size in sizes):
            raise check.error(
                f"{name} is {list(sizes)}; it needs {count} numbers from {least} to {_MOST_STEP}"
            )
    grid, frame = [], [x.shape[-3]]
    for axis in (0, 1):  # not by a Window, since the sizes may be symbols
        padded = x.shape[axis - 2] + padding[axis] + padding[axis + 2]
        reach = (weight.shape[axis + 2] - 1) * dilation[axis] + 1
        if x.shape[axis - 2] == 0 or padded < reach:
            raise check.error(
                f"the window, of {reach} pixels, does not fit in an input of shape "
                f"{list(x.shape)}; use a larger input, or more padding"
            )
        grid.append((padded - reach) // stride[axis] + 1)
        frame.append(padded)
    shape = (*x.shape[:-3], weight.shape[0], *grid)
    if any(math.prod(each) > _LARGEST for each in (frame, shape[-3:], weight.shape)):
        raise check.error(
            f"a padded image, its result or weight has over {_LARGEST} numbers; cut it up"
        )
    check.vector("bias", bias, weight.shape[:1])
    check.spreads("residual", residual, shape)
    check.activation(activation)
    order = (0, 2, 3, 1) if x.ndim == 4 else (1, 2, 0)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: Sequence[int],
    eps: float,
    op: str = "layer_norm",
) -> Tensor:
    check = _Check(op, x)
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise check.error(
            f"normalized_shape is {list(shape)}; it must be the end of the input's {list(x.shape)}"
        )
    if not 0 <= eps < math.inf:
        raise check.error(f"eps is {eps}; it must be finite, and at least 0")
    check.vector("weight", weight, shape)
    check.vector("bias", bias, shape)
    check.spreads("residual", residual, x.shape)
    return x.new_empty(x.shape)


def rms_norm(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, shape: Sequence[int], eps: float
) -> Tensor:
    return layer_norm(x, weight, None, residual, shape, eps, "rms_norm")


def summed(ndim: int, dims: Sequence[int]) -> set[int]:
    """None of them means all."""
    return {dim % ndim for dim in dims} if dims and ndim else set(range(ndim))


def total(x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    check, ndim = _Check("sum", x), max(x.ndim, 1)
    if not all(-ndim <= dim < ndim for dim in dims) or len(summed(ndim, dims)) < len(dims):
        raise check.error(
            f"dim is {list(dims)}; each must be from {-ndim} to {ndim - 1}, and be named once"
        )
    gone = summed(x.ndim, dims)
    sizes = enumerate(x.shape)
    return x.new_empty([1 if i in gone else size for i, size in sizes if keepdim or i not in gone])


def scale_add(
    x: Tensor,
    scales: Tensor | None,
    shifts: Tensor | None,
    residual: Tensor | None,
    scale: float,
    shift: float,
    activation: str | None,
) -> Tensor:
    """`scales` and `shifts` take the place of the numbers."""
    check = _Check("scale_add", x)
    check.spreads("scale", scales, x.shape[-1:], x.dtype, torch.float32)
    check.spreads("shift", shifts, x.shape[-1:], x.dtype, torch.float32)
    check.spreads("residual", residual, x.shape)
    check.activation(activation)
    return torch.empty_like(x) if scales is None and shifts is None else x.new_empty(x.shape)


def mish(x: Tensor) -> Tensor:
    _Check("mish", x)
    return torch.empty_like(x)


def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    _Check("mish_backward", x).spreads("grad", grad, x.shape)
    return torch.empty_like(x)
