"""The public functions. Each puts its arguments in the one form that its op's schema takes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from crosslane.errors import InputError
from crosslane.torch import ops

Sizes = int | Sequence[int]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual"""
    return _call(ops.linear, x, weight, bias, residual, activation)


def attention(
    qkv: Tensor,
    offsets: Tensor,
    heads: int,
    *,
    kv_heads: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
) -> Tensor:
    """Attention within each sequence, which is rows `offsets[i]` to `offsets[i + 1]` of `qkv`.

    A row is `heads` queries, then `kv_heads` keys, then as many values. A query sees the keys that
    are at most `window` tokens away.
    """
    kv_heads = heads if kv_heads is None else kv_heads
    return _call(ops.attention, qkv, offsets, heads, kv_heads, scale, causal, window)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(conv2d(x, weight, bias, ...) + residual), with the channels last in memory"""
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if padding == "same" and stride == [1, 1]:
        both = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilation, strict=False)]
        sides = [each // 2 for each in both] + [each - each // 2 for each in both]
    elif padding == "valid":
        sides = [0] * 4
    elif isinstance(padding, str):
        raise InputError(
            f"conv2d: padding is {padding!r}; use numbers, 'valid', or 'same' with a stride of 1"
        )
    else:
        sides = _pair("padding", padding) * 2
    return _call(ops.conv2d, x, weight, bias, residual, stride, sides, dilation, groups, activation)


def layer_norm(
    x: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """layer_norm(x + residual, ...)"""
    return _call(ops.layer_norm, x, weight, bias, residual, _list(normalized_shape), eps)


def rms_norm(
    x: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """rms_norm(x + residual, ...)"""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _call(ops.rms_norm, x, weight, residual, _list(normalized_shape), eps)


def sum(x: Tensor, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Accumulated in fp32, in an order that is the same on every run."""
    return _call(ops.total, x, [] if dim is None else _list(dim), keepdim)


def scale_add(
    x: Tensor,
    scale: float | Tensor,
    residual: Tensor | None = None,
    *,
    shift: float | Tensor = 0.0,
    activation: str | None = None,
) -> Tensor:
    """activation(x * scale + shift + residual)

    `scale` and `shift` are each one number, or one for each index of the last dimension.
    """
    scales, scale = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    shifts, shift = (shift, 0.0) if isinstance(shift, Tensor) else (None, shift)
    return _call(ops.scale_add, x, scales, shifts, residual, scale, shift, activation)


def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))"""
    return _call(ops.mish, x)


def _call(op: ops.Op, *arguments: object) -> Tensor:
    """PyTorch would drop a tangent without a word."""
    if not torch.compiler.is_compiling():
        for each in arguments:
            if isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None:
                raise InputError("crosslane.torch has no forward-mode gradients; use PyTorch's op")
    return op(*arguments)


def _list(sizes: Sizes) -> list[int]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes]


def _pair(name: str, sizes: Sizes) -> list[int]:
    listed = _list(sizes)
    if len(listed) not in (1, 2):
        raise InputError(f"conv2d: {name} is {sizes}; give one number, or two")
    return [listed[0], listed[-1]]
