"""Conv over NHWC pixels, with the bias, the residual and the activation. The candidates are:

  implicit    a GEMM whose rows are output pixels, and whose depth is the weight's own order:
              [window row][window column][channel]. Nothing is padded to a tile but the very end,
              so a 7 x 7 stem of 3 channels is 147 deep, and not 49 x 16.
  depthwise   with one channel in a group there is nothing to multiply, and it is bound by memory
  as linear   those of `linear.py`, for a 1 x 1 window that visits every pixel
  cudnn       the vendor's, and then Scale in place. PyTorch's fused forms allocate their result,
              and copying that into the arena is the same one pass.

The geometry is in arguments and not in constants, so that a network's layers share compiled code.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.kernels import linear
from crosslane.backends.cuda.kernels.activation import ACTIVATIONS, activate
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, in_turn
from crosslane.backends.cuda.kernels.linear import start_from
from crosslane.backends.cuda.kernels.operands import Candidate, ends, random_weights
from crosslane.backends.cuda.kernels.scale import scale
from crosslane.backends.cuda.kernels.window import GEOMETRY, corners, geometry, read_tap, tile_of
from crosslane.program import Activation, Window


@dataclass(frozen=True)
class Operands:
    """All are contiguous, and of one type. One item has fewer than 2**31 numbers."""

    out: Tensor  # [items, height, width, channels], as are `x` and `residual`
    x: Tensor
    weight: Tensor  # [out's channels, *window.size, x's channels / groups]
    bias: Tensor
    window: Window
    groups: int
    activation: Activation
    residual: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.out.shape[:3].numel()

    @property
    def shape(self) -> str:
        w = self.window
        return (
            f"conv {triton.next_power_of_2(self.rows)} {tuple(self.x.shape[1:])} "
            f"{tuple(self.weight.shape)} {w.stride} {w.padding} {w.dilation} {self.x.dtype} "
            f"{self.activation.name}{'' if self.residual is None else ' residual'}"
        )

    def candidates(self) -> list[Candidate]:
        """The first is one of ours, which suits any GPU."""
        found: list[Candidate] = [Depthwise()] if _is_depthwise(self) else [*_tiles(self)]
        if self.groups == 1 and self.window == Window((1, 1)):
            found += map(AsLinear, _as_linear(self).candidates())
        symmetric = self.window.padding[:2] == self.window.padding[2:]
        has_cudnn = self.x.is_cuda and capabilities.of(self.x.device).cudnn
        if symmetric and has_cudnn and torch.backends.cudnn.is_available():
            found.append(Cudnn())
        return found

    def randomized(self, random: torch.Generator) -> Self:
        weight, bias = random_weights(self.weight, self.bias, (self.x, self.residual), random)
        return replace(self, weight=weight, bias=bias)

    def sample(self) -> tuple[Tensor, Tensor]:
        w, got = self.window, ends(self.out, 1)
        top, left, bottom, right = w.padding
        x = functional.pad(_nchw(ends(self.x, 1)), (left, right, top, bottom))
        taps = functional.unfold(x, w.size, w.dilation, 0, w.stride).unflatten(1, (self.groups, -1))
        weight = _nchw(self.weight).double().flatten(1).unflatten(0, (self.groups, -1))
        y = (weight @ taps).flatten(1, 2).mT.reshape(got.shape) + self.bias.double()
        y = y if self.residual is None else y + ends(self.residual, 1)
        return got, ACTIVATIONS[self.activation](y)


@dataclass(frozen=True)
class Implicit:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def bind(self, o: Operands) -> Launch:
        (outputs, _, wide, depth), channels, w = o.weight.shape, o.x.shape[3], o.window
        columns, run = outputs // o.groups, wide * depth
        is_unbroken = o.groups == 1 and (w.dilation[1] == 1 or wide == 1)
        is_even = is_unbroken and run % self.depth == 0
        grid = triton.cdiv(o.rows, self.rows) * triton.cdiv(columns, self.columns), o.groups
        return bind(
            _implicit, grid, o.out, o.x, o.weight, o.bias, o.residual, o.rows, *o.out.shape[1:3],
            o.x.shape[1], o.x.shape[2] * channels, w.stride[0], w.stride[1] * channels,
            w.padding[0], w.padding[1] * channels, w.dilation[0], w.dilation[1] * channels,
            run // self.depth, columns, w.taps * depth, ACTIVATION=o.activation.name,
            RUN=None if is_even else run, GROUP=None if is_unbroken else depth,
            PADDED=any(w.padding), ROWS=self.rows, COLUMNS=self.columns, DEPTH=self.depth,
            num_warps=self.warps, num_stages=self.stages,
        )  # fmt: skip


@dataclass(frozen=True)
class Depthwise:
    def bind(self, o: Operands) -> Launch:
        grid, tile = tile_of(o.out)
        return bind(
            _depthwise, grid, o.out, o.x, o.weight, o.bias, o.residual,
            *geometry(o.out, o.x, o.window), ACTIVATION=o.activation.name, TALL=o.window.size[0],
            BROAD=o.window.size[1], CHANNELS=o.groups, COPIES=len(o.weight) // o.groups, **tile,
        )  # fmt: skip


@dataclass(frozen=True)
class AsLinear:
    candidate: Candidate

    def bind(self, o: Operands) -> Launch:
        return self.candidate.bind(_as_linear(o))


@dataclass(frozen=True)
class Cudnn:
    borrows = True

    def bind(self, o: Operands) -> Launch:
        w = o.window
        # Its own benchmarking would take all the free memory, for workspaces.
        convolve = partial(
            torch.ops.aten.cudnn_convolution.out, _nchw(o.x), _nchw(o.weight), w.padding[:2],
            w.stride, w.dilation, o.groups, benchmark=False, deterministic=True, allow_tf32=False,
            out=_nchw(o.out),
        )  # fmt: skip
        return in_turn(convolve, scale(o.out, o.out, None, o.bias, o.activation, o.residual))


def _is_depthwise(o: Operands) -> bool:
    return o.groups > 1 and o.weight.shape[3] == 1


def _tiles(o: Operands) -> list[Implicit]:
    columns, run = len(o.weight) // o.groups, o.weight.shape[2] * o.weight.shape[3]
    if o.x.dtype == torch.float32:
        tiles = [(16, 16, 64, 4, 2) if o.rows <= 64 else (64, 64, 32, 4, 2)]
    elif run % 8:  # it is read a number at a time, into registers
        tiles = [(64, 64, 16, 4, 2), (128, 64, 16, 8, 2)]
    elif o.rows <= 256:
        tiles = [(16, 32, 256, 4, 3), (64, 32, 128, 4, 4)]
    elif o.rows <= 4096:
        tiles = [(64, 64, 64, 4, 4), (64, 32, 128, 4, 4)]
    else:
        tiles = [
            (128, 128, 64, 4, 3),
            (256, 64, 64, 4, 3) if columns <= 64 else (128, 256, 64, 8, 3),
        ]
    widest, deepest = (max(16, triton.next_power_of_2(n)) for n in (columns, o.weight[0].numel()))
    fitted = (Implicit(r, min(c, widest), min(d, deepest), *rest) for r, c, d, *rest in tiles)
    return list(dict.fromkeys(fitted))


def _as_linear(o: Operands) -> linear.Operands:
    out, x, residual = o.out.flatten(0, 2), o.x.flatten(0, 2), o.residual
    residual = None if residual is None else residual.flatten(0, 2)
    return linear.Operands(out, x, o.weight.flatten(1), o.bias, o.activation, residual, True)


def _nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


@triton.jit(do_not_specialize=["rows", "out_height", "out_width", "height", "down", "top", "steps"])
def _implicit(
    out, x, weight, bias, residual, rows, out_height, out_width, height, line, down, across, top,
    left, gap_down, gap_across, steps, columns, depth, ACTIVATION: tl.constexpr,
    RUN: tl.constexpr, GROUP: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A `line` of the image, and all that goes along it, is counted in numbers and not in pixels.

    A row of the window is RUN numbers, or else `steps` whole tiles. They are neighbours in `x`,
    unless they come GROUP at a time.
    """
    tiles, group = tl.cdiv(columns, COLUMNS), tl.program_id(1)
    row = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel = group * columns + column
    item, y0, x0 = corners(row, out_height, out_width, down, across, top, left)
    corner = x + (item * height + y0) * line + x0
    shift = tl.load(bias + channel, column < columns)
    await_inputs(EARLY)
    index = row.to(tl.int64) * (tl.num_programs(1) * columns) + channel
    total = start_from(residual, index, (row < rows) & (column < columns), residual is not None)
    for step in range(tl.cdiv(depth, DEPTH)):
        k = step * DEPTH + tl.arange(0, DEPTH)
        inside, wanted = row < rows, column < columns
        if RUN is None:
            dy, dx = step // steps * gap_down, step % steps * DEPTH + tl.arange(0, DEPTH)[None, :]
        else:
            dy, dx = k[None, :] // RUN * gap_down, k[None, :] % RUN
            inside, wanted = inside & (k[None, :] < depth), wanted & (k[:, None] < depth)
        if GROUP is not None:
            dx = dx // GROUP * gap_across + group * GROUP + dx % GROUP
        if PADDED:
            inside = inside & (y0 + dy >= 0) & (y0 + dy < height)
            inside = inside & (x0 + dx >= 0) & (x0 + dx < line)
        a = tl.load(corner + (dy * line + dx), inside, 0.0)
        b = tl.load(weight + channel * depth + k[:, None], wanted, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    _finish(out, index, (row < rows) & (column < columns), total + shift, ACTIVATION)


@triton.jit(do_not_specialize=GEOMETRY)
def _depthwise(
    out, x, weight, bias, residual, rows, out_height, out_width, height, width, down, across, top,
    left, gap_down, gap_across, ACTIVATION: tl.constexpr, TALL: tl.constexpr, BROAD: tl.constexpr,
    CHANNELS: tl.constexpr, COPIES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = column < CHANNELS * COPIES
    live, channel = (row < rows) & exists, column if COPIES == 1 else column // COPIES
    item, y0, x0 = corners(row, out_height, out_width, down, across, top, left)
    index = row.to(tl.int64) * (CHANNELS * COPIES) + column
    shift = tl.load(bias + column, exists, 0.0)
    await_inputs(EARLY)
    total = start_from(residual, index, live, residual is not None) + shift
    for i in range(TALL):
        for j in tl.static_range(BROAD):
            y, at = y0 + i * gap_down, x0 + j * gap_across
            tap, _ = read_tap(x, item, y, at, height, width, channel, live, 0.0, CHANNELS)
            total += tap * tl.load(weight + (column * TALL + i) * BROAD + j, exists, 0.0)
    _finish(out, index, live, total, ACTIVATION)


@triton.jit
def _finish(out, index, inside, y, ACTIVATION: tl.constexpr):
    tl.store(out + index, activate(y, ACTIVATION, out.dtype.element_ty == tl.float32), inside)
