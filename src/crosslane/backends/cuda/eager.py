"""Single ops on CUDA tensors, for `crosslane.torch`. Each is as in `backends/cpu/eager.py`.

They only launch, on the current stream, so a CUDA graph can capture them. Tuning would wait for the
GPU, so where there are candidates, the first of ours is taken.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import overload

import torch
from torch import Tensor
from torch.nn import functional
from triton.runtime.errors import OutOfResources

from crosslane.backends.cuda.kernels import conv as convs
from crosslane.backends.cuda.kernels import linear as linears
from crosslane.backends.cuda.kernels.attention import attention as attend
from crosslane.backends.cuda.kernels.eager import list_tiles, partial_sums, sum_runs
from crosslane.backends.cuda.kernels.launch import overlapping
from crosslane.backends.cuda.kernels.norm import norm as normalize
from crosslane.backends.cuda.kernels.scale import scale as rescale
from crosslane.backends.cuda.staging import Bucket
from crosslane.errors import DeviceError, InputError
from crosslane.program import Activation, Window

_MOST_NUMBERS = 2**31 - 2**24  # where indices have 32 bits, with room for a masked tile
_MOST_TILES = 1 << 15  # of queries, in attention's grid
_MOST_GROUPS = 65535  # in a grid's second dimension
_WIDE_HEAD = 256  # bytes. Beyond it, only small tiles leave room in shared memory.
_WIDEST_NORM = 1 << 16
_NARROWEST_HEAD = 16  # that the Tensor Cores multiply
_ALIGNMENT = 16  # bytes, for bulk copies


@contextmanager
def launching(out: Tensor) -> Iterator[None]:
    """A kernel that starts early reads its weights at once, but here they may be just made."""
    before = overlapping.set(False)
    try:
        with torch.cuda.device_of(out):
            yield
    except OutOfResources as error:
        raise DeviceError(
            f"the tiles do not fit in {out.device} ({error}); use 16 bits, or narrower heads"
        ) from error
    finally:
        overlapping.reset(before)


def linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    residual: Tensor | None,
) -> None:
    _limit("linear", "weight", weight.numel(), _MOST_NUMBERS)
    bias = out.new_zeros(len(weight)) if bias is None else _dense(bias)
    o = linears.Operands(out, _aligned(x), _aligned(weight), bias, activation, _dense(residual))
    offered = linears.candidates(o, allow_teams=False)  # which only tuning may trust
    next(each for each in offered if isinstance(each, linears.Tiles)).bind(o)()


def attention(
    out: Tensor,
    qkv: Tensor,
    offsets: Tensor,
    heads: int,
    kv_heads: int,
    scale: float,
    reach: tuple[int | None, int | None],
) -> None:
    tokens, width = len(qkv), out.shape[1] // heads
    if width < _NARROWEST_HEAD:
        wide = out.new_empty(tokens, heads, _NARROWEST_HEAD)
        qkv = functional.pad(qkv.unflatten(1, (-1, width)), (0, _NARROWEST_HEAD - width))
        attention(wide.flatten(1), qkv.flatten(1), offsets, heads, kv_heads, scale, reach)
        out.view(tokens, heads, width).copy_(wide[..., :width])
        return
    _limit("attention", "qkv", qkv.numel(), _MOST_NUMBERS)
    tile_rows = Bucket(1 if width * qkv.itemsize > _WIDE_HEAD else tokens).tile_rows
    _limit("attention", "a column of qkv", tokens, _MOST_TILES * tile_rows)
    _limit("attention", "offsets", len(offsets), _MOST_NUMBERS // 4)
    tiles = out.new_empty((3, len(offsets) + tokens // tile_rows), dtype=torch.int32)
    counts = tiles.new_empty(4)
    list_tiles(tiles, counts, _dense(offsets), tokens, tile_rows)()
    attend(out, _dense(qkv), heads, scale, None, reach, tiles, counts, tile_rows)()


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
    _limit("conv2d", "the result, for one channel,", out.shape[:3].numel(), _MOST_NUMBERS)
    if groups > _MOST_GROUPS:
        raise InputError(f"conv2d: groups is {groups}; a GPU takes at most {_MOST_GROUPS}")
    bias = out.new_zeros(len(weight)) if bias is None else _dense(bias)
    o = convs.Operands(out, x, weight, bias, window, groups, activation, residual)
    o.candidates()[0].bind(o)()


def norm(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
) -> None:
    _limit("a norm", "a row", x.shape[1], _WIDEST_NORM)
    x, affine = _dense(x), (_dense(weight), _dense(bias))
    normalize(out, None, x, _dense(residual), *affine, epsilon, centred)()


def scale(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    factor: Tensor | float,
    shift: Tensor | float,
    activation: Activation,
) -> None:
    by = _dense(factor) if isinstance(factor, Tensor) else None if factor == 1 else factor
    plus = _dense(shift) if isinstance(shift, Tensor) else shift or None
    rescale(out, _dense(x), by, plus, activation, _dense(residual), _dense(gate))()


def total(out: Tensor, x: Tensor) -> None:
    """Programs sum fixed runs, and another pass sums those. With no atomics, the order holds."""
    if x.shape[2] == 1:  # each row becomes a column, so that a tile can take several short ones
        out, x = out.T, x.permute(2, 1, 0)
    while (runs := sum_runs(x)) > 1:
        sums = x.new_empty((x.shape[0], runs, x.shape[2]), dtype=torch.float32)
        partial_sums(sums, x)()
        x = sums
    partial_sums(out[:, None], x)()


@overload
def _dense(tensor: Tensor) -> Tensor: ...
@overload
def _dense(tensor: Tensor | None) -> Tensor | None: ...
def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _limit(op: str, what: str, count: int, most: int) -> None:
    if count > most:
        raise InputError(f"{op}: {what} has {count} numbers; a GPU takes at most {most}, so cut it")
