"""Single ops on CPU tensors, for `crosslane.torch`, which has checked their shapes and types.

Each fills `out`, which is contiguous and not empty. The others may have any strides.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from crosslane.backends.cpu import _native
from crosslane.errors import DeviceError, InputError
from crosslane.program import Activation, Window

_eager: Any = _native.eager  # type: ignore[attr-defined]  # native/cpu/eager.cpp
_NUMBERS = {
    torch.float32: _eager.Number.F32,
    torch.bfloat16: _eager.Number.BF16,
    torch.float16: _eager.Number.F16,
}
_ACTIVATIONS = {each: _native.Activation[each.name] for each in Activation}
_AS_THEY_ARE = {type(None), bool, int, float}
_FLAT_WIDTH = 512  # of the rows that a tensor is cut into, if its own do not matter
_WIDEST = 1 << 28
_DEEPEST_FILTER = 1 << 24  # gathering counts the bytes of 16 rows of taps in 32 bits
_LONGEST_SEQUENCE = 1 << 20

kernels = _native.usable_kernels()[0]


def linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    residual: Tensor | None,
) -> None:
    _check_width("linear", max(weight.shape))
    _run("linear", out, x, weight, _or(bias, 0.0), activation, residual)


def attention(
    out: Tensor,
    qkv: Tensor,
    offsets: Tensor,
    heads: int,
    kv_heads: int,
    scale: float,
    reach: tuple[int | None, int | None],
) -> None:
    ends = offsets.tolist()
    lengths = [end - begin for begin, end in pairwise(ends)]
    if ends[0] != 0 or ends[-1] != len(qkv) or min(lengths) < 0:
        raise InputError(
            f"attention: offsets go from {ends[0]} to {ends[-1]}, by a least step of "
            f"{min(lengths)}; they must go from 0 to the {len(qkv)} rows of qkv, and never fall"
        )
    if max(lengths) > _LONGEST_SEQUENCE:
        raise InputError(f"attention: a sequence has over {_LONGEST_SEQUENCE} tokens; cut it up")
    limits = (_LONGEST_SEQUENCE if far is None else min(far, _LONGEST_SEQUENCE) for far in reach)
    _run("attention", out, qkv, ends, heads, kv_heads, scale, *limits)


def conv(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    activation: Activation,
    residual: Tensor | None,
) -> None:
    """The tensors are contiguous, with their channels last."""
    w = window
    down, across = (
        _native.Axis(
            x.shape[1 + i], out.shape[1 + i], w.size[i], w.stride[i], w.padding[i], w.dilation[i]
        )
        for i in (0, 1)
    )
    out, x, weight = out.flatten(0, 2), x.flatten(0, 2), weight.flatten(1)
    common = _or(bias, 0.0), _native.Window(down, across)
    ending = activation, None if residual is None else residual.flatten(0, 2)
    _check_width("conv2d", weight.shape[0])
    _check_width("conv2d", weight.shape[1], _DEEPEST_FILTER, "a filter")
    if groups > 1 and groups == x.shape[1]:
        x = x if groups == len(weight) else x.repeat_interleave(len(weight) // groups, 1)
        _run("depthwise", out, x, weight.T, *common, *ending)
    else:
        _run("conv", out, x, weight, *common, groups, *ending)


def norm(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
) -> None:
    _check_width("a norm", x.shape[1])
    _run("norm", out, x, residual, _or(weight, 1.0), _or(bias, 0.0), epsilon, centred)


def scale(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    factor: Tensor | float,
    shift: Tensor | float,
    activation: Activation,
) -> None:
    """Without a tensor for `factor` or `shift`, the others are a single row."""
    matrices, width = (out, x, residual, gate), out.shape[1]
    if isinstance(factor, Tensor) or isinstance(shift, Tensor) or width <= _FLAT_WIDTH:
        _check_width("scale_add", width)
        _run("scale", *matrices, factor, shift, activation)
        return
    rows = [None if each is None else each.contiguous() for each in matrices]
    whole, rest = divmod(width, _FLAT_WIDTH)
    for shape in [(0, whole, _FLAT_WIDTH), (width - rest, 1, rest)][: 2 if rest else 1]:
        arrays = (None if row is None else _part(row, *shape) for row in rows)
        _run("scale", *arrays, factor, shift, activation)


def total(out: Tensor, x: Tensor) -> None:
    """Over the middle of three dimensions. Each pass leaves the sums of fixed runs, in fp32."""
    before, length, after = x.shape
    x = x[:, :, 0] if after == 1 else x.flatten(0, 1)
    while True:
        left = -(-length // (_eager.LONGEST_RUN if after == 1 else _eager.SUMMED_ROWS))
        is_last = left == 1 and out.dtype == torch.float32
        shape = (before, left) if after == 1 else (before * left, after)
        sums = out if is_last else out.new_empty(shape, dtype=torch.float32)
        _run("sum_rows", sums, x) if after == 1 else _run("sum_columns", sums, x, length)
        if left == 1:
            break
        x, length = sums, left
    if not is_last:
        out.copy_(sums)


@lru_cache(maxsize=4)
def _machine(kernels: _native.Kernels, threads: int) -> Any:
    return _eager.Machine(kernels, threads)


def _run(op: str, *arguments: object) -> None:
    copies: list[Tensor] = []
    lowered = [each if type(each) in _AS_THEY_ARE else _lowered(each, copies) for each in arguments]
    try:
        getattr(_machine(kernels, torch.get_num_threads()), op)(*lowered)
    except MemoryError:
        raise DeviceError(f"{op}: there is not enough memory; use smaller tensors") from None
    except RuntimeError as error:
        raise DeviceError(
            f"cannot start the cpu's threads ({error}); use fewer, with torch.set_num_threads"
        ) from error


def _lowered(argument: object, copies: list[Tensor]) -> object:
    """`copies` keeps alive those that had to be made."""
    if type(argument) is Activation:
        return _ACTIVATIONS[argument]
    if not isinstance(argument, Tensor):
        return argument
    sizes, steps = argument.shape, argument.stride()
    if steps[-1] != 1:
        copies.append(argument := argument.contiguous())
        steps = argument.stride()
    rows, step = (1, 0) if len(sizes) == 1 else (sizes[0], steps[0])
    shape = rows, sizes[-1], step * argument.itemsize
    return _eager.Array(argument.data_ptr(), _NUMBERS[argument.dtype], *shape)


def _part(row: Tensor, first: int, rows: int, width: int) -> object:
    address, size = row.data_ptr(), row.itemsize
    return _eager.Array(address + first * size, _NUMBERS[row.dtype], rows, width, width * size)


def _or(vector: Tensor | None, number: float) -> Tensor | float:
    return number if vector is None else vector


def _check_width(op: str, width: int, most: int = _WIDEST, what: str = "a row") -> None:
    if width > most:
        raise InputError(f"{op}: {what} has {width} numbers; the cpu takes at most {most}")
