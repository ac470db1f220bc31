"""The ops of `torch.ops.crosslane`. Each views its tensors as matrices, for a back end."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from types import ModuleType

import torch
from torch import Tensor

from crosslane.backends.cpu import eager as on_cpu
from crosslane.errors import DeviceError, InputError
from crosslane.program import Activation, Window
from crosslane.torch import gradients, results
from crosslane.torch.results import ACTIVATIONS

Op = Callable[..., Tensor]


@contextmanager
def kernels_for(out: Tensor) -> Iterator[ModuleType]:
    if not out.is_cuda:
        yield on_cpu
        return
    try:
        from crosslane.backends.cuda import eager as on_cuda
    except ModuleNotFoundError as error:
        raise DeviceError(
            f'CUDA tensors need Triton ({error}); install it with: pip install ".[cuda]"'
        ) from error
    with on_cuda.launching(out):
        yield on_cuda


def _op(name: str, result: Op, backward: gradients.Rule | None = None) -> Callable[[Op], Op]:
    def define(function: Op) -> Op:
        @wraps(function)
        def guarded(*arguments: object) -> Tensor:
            for each in arguments:
                if isinstance(each, Tensor) and _lacks_memory(each):
                    raise InputError(
                        f"{name}: a tensor of shape {list(each.shape)} has had its storage freed "
                        "or shrunk; if it is a sharded parameter, gather it first"
                    )
            return function(*arguments)

        op = torch.library.custom_op(f"crosslane::{name}", guarded, mutates_args=())
        op.register_fake(result)
        rule = backward or gradients.refusal(name)
        op.register_autograd(rule.backward, setup_context=rule.remember)
        return op

    return define


def _lacks_memory(x: Tensor) -> bool:
    """FSDP resizes a storage under its tensors, and the kernels take bare addresses."""
    if x.layout is not torch.strided or not (span := x.numel()):
        return False
    if not x.is_contiguous():
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return (int(x.storage_offset()) + span) * x.itemsize > x.untyped_storage().nbytes()


@_op("linear", results.linear)
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
) -> Tensor:
    out = results.linear(x, weight, bias, residual, activation)
    if out.numel():
        if not x.numel():  # a sum of no products
            x, weight = (each.new_zeros((*each.shape[:-1], 1)) for each in (x, weight))
        x, weight = _matrix(x, x.shape[-1]), _matrix(weight, x.shape[-1])
        y, residual = _rows(weight.shape[0], out, residual)
        bias = _vector(bias, weight.shape[0])
        with kernels_for(out) as kernels:
            kernels.linear(y, x, weight, bias, ACTIVATIONS[activation], residual)
    return out


@_op("attention", results.attention)
def attention(
    qkv: Tensor,
    offsets: Tensor,
    heads: int,
    kv_heads: int,
    scale: float | None,
    causal: bool,
    window: int | None,
) -> Tensor:
    out = results.attention(qkv, offsets, heads, kv_heads, scale, causal, window)
    if out.numel():
        scale = scale or (out.shape[1] // heads) ** -0.5
        behind = None if window is None or window >= len(qkv) else window
        reach = behind, 0 if causal else behind
        with kernels_for(out) as kernels:
            kernels.attention(out, qkv, offsets, heads, kv_heads, scale, reach)
    return out


@_op("conv2d", results.conv2d)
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
    def channels_last(tensor: Tensor) -> Tensor:
        return (tensor if tensor.ndim == 4 else tensor[None]).permute(0, 2, 3, 1).contiguous()

    out = results.conv2d(x, weight, bias, residual, stride, padding, dilation, groups, activation)
    if out.numel():
        y, x, weight = map(channels_last, (out, x, weight))
        residual = None if residual is None else channels_last(residual.expand(out.shape))
        window = Window(
            (weight.shape[1], weight.shape[2]),
            (stride[0], stride[1]),
            (padding[0], padding[1], padding[2], padding[3]),
            (dilation[0], dilation[1]),
        )
        with kernels_for(out) as kernels:
            kernels.conv(y, x, weight, bias, window, groups, ACTIVATIONS[activation], residual)
    return out


@_op("layer_norm", results.layer_norm)
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: Sequence[int],
    eps: float,
) -> Tensor:
    out = results.layer_norm(x, weight, bias, residual, shape, eps)
    return _norm(out, x, residual, weight, bias, math.prod(shape), eps, centred=True)


@_op("rms_norm", results.rms_norm)
def rms_norm(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, shape: Sequence[int], eps: float
) -> Tensor:
    out = results.rms_norm(x, weight, residual, shape, eps)
    return _norm(out, x, residual, weight, None, math.prod(shape), eps, centred=False)


@_op("sum", results.total, gradients.SUM)
def total(x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    out = results.total(x, dims, keepdim)
    if not x.numel():
        return out.zero_()
    # As [before, summed, after]. That is a view if the summed dimensions are neighbours in memory.
    order, gone = _memory_order(x), results.summed(x.ndim, dims)
    summed, kept = [d for d in order if d in gone], [d for d in order if d not in gone]
    at = order.index(summed[0]) if summed else 0
    before, after = (math.prod(x.shape[d] for d in part) for part in (kept[:at], kept[at:]))
    ascending = sorted(kept)
    target = out
    if kept != ascending:
        target = out.view([x.shape[d] for d in ascending]).permute([*map(ascending.index, kept)])
    y = target if target.is_contiguous() else target.new_empty(target.shape)
    x = x.permute([*kept[:at], *summed, *kept[at:]]).reshape(before, -1, after)
    with kernels_for(out) as kernels:
        kernels.total(y.view(before, after), x)
    if y is not target:
        target.copy_(y)
    return out


@_op("scale_add", results.scale_add)
def scale_add(
    x: Tensor,
    scales: Tensor | None,
    shifts: Tensor | None,
    residual: Tensor | None,
    scale: float,
    shift: float,
    activation: str | None,
) -> Tensor:
    out = results.scale_add(x, scales, shifts, residual, scale, shift, activation)
    affine = scale if scales is None else scales, shift if shifts is None else shifts
    return _scale(out, x, ACTIVATIONS[activation], affine, residual=residual)


@_op("mish", results.mish, gradients.MISH)
def mish(x: Tensor) -> Tensor:
    return _scale(results.mish(x), x, Activation.MISH)


@_op("mish_backward", results.mish_backward)
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return _scale(results.mish_backward(grad, x), x, Activation.MISH_SLOPE, gate=grad)


def _norm(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    width: int,
    eps: float,
    centred: bool,
) -> Tensor:
    if out.numel():
        affine = _vector(weight, width), _vector(bias, width)
        with kernels_for(out) as kernels:
            kernels.norm(*_rows(width, out, x, residual), *affine, eps, centred)
    return out


def _scale(
    out: Tensor,
    x: Tensor,
    activation: Activation,
    affine: tuple[Tensor | float, Tensor | float] = (1.0, 0.0),
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """With one scale and shift for all, the kernels get a single row, in the order of memory."""
    if out.numel():
        by_column = out.ndim and any(isinstance(each, Tensor) for each in affine)
        width = out.shape[-1] if by_column else out.numel()
        scale, shift = (_vector(a, width) if isinstance(a, Tensor) else a for a in affine)
        with kernels_for(out) as kernels:
            kernels.scale(*_rows(width, out, x, residual, gate), scale, shift, activation)
    return out


def _rows(width: int, out: Tensor, *others: Tensor | None) -> list[Tensor | None]:
    """`out` as a matrix, and the others laid out like it. Those that cannot be views are copies."""
    order = None if out.is_contiguous() else _memory_order(out)

    def rows(tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.shape == out.shape else tensor.expand(out.shape)
        return _matrix(tensor.permute(order) if order else tensor, width)

    return [None if each is None else rows(each) for each in (out, *others)]


def _matrix(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.ndim == 2 and tensor.shape[1] == width else tensor.reshape(-1, width)


def _vector(tensor: Tensor | None, width: int) -> Tensor | None:
    if tensor is None or tensor.shape == (width,):
        return tensor
    return tensor.reshape(-1).expand(width)


def _memory_order(x: Tensor) -> list[int]:
    sizes, steps = x.shape, x.stride()
    return sorted(range(x.ndim), key=lambda dim: (sizes[dim] == 1, -steps[dim]))
