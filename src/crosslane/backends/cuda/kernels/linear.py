"""Linear: x @ weight.T, with its bias, activation and residual applied in registers.

There are four kinds of candidate, and tuning.py keeps the fastest for each shape:

  cublas   the vendor's GEMM, where it has the activation as an epilogue, or else followed by Scale
  plain    pointer loads; narrow, deep tiles spread a query's weights over the whole GPU
  tma      Hopper's bulk copies, for large batches
  teams    those of team_linear.py, for large batches with no residual, on Hopper alone

Columns vary fastest over the grid, so a block of x is read from memory once and then from L2. Where
the order allows, the sum starts from the residual, which then takes no registers of its own.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.kernels import gluon
from crosslane.backends.cuda.kernels.activation import ACTIVATIONS, activate
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, in_turn
from crosslane.backends.cuda.kernels.operands import Candidate, ends, random_weights
from crosslane.backends.cuda.kernels.scale import scale
from crosslane.program import Activation

_MAX_GRID = 65535  # programs, in any dimension but the first


@dataclass(frozen=True)
class Operands:
    """All are contiguous. `out` and `residual` may be fp32 where the others are not."""

    out: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor
    activation: Activation
    residual: Tensor | None = None
    residual_first: bool = False  # it is added before the activation, as in a Conv
    # For fp8_linear.py, one fp32 each: the factors of the sum, and of the activation's result.
    before: Tensor | None = None
    after: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.residual is None and self.out.dtype == self.x.dtype

    @property
    def adds_first(self) -> bool:
        """Whether there is a residual that can go in before the activation."""
        in_order = self.residual_first or self.activation is Activation.NONE
        return self.residual is not None and in_order

    @property
    def shape(self) -> str:
        (rows, depth), columns = self.x.shape, len(self.weight)
        shape = f"linear {triton.next_power_of_2(rows)}x{depth}x{columns} {self.x.dtype}"
        shape += f" {self.activation.name}"
        if self.residual is not None:
            shape += f" {'after' if self.residual_first else 'plus'} {self.residual.dtype}"
        return shape if self.out.dtype == self.x.dtype else f"{shape} to {self.out.dtype}"

    def candidates(self) -> list[Candidate]:
        return candidates(self)

    def randomized(self, random: torch.Generator) -> Self:
        weight, bias = random_weights(self.weight, self.bias, (self.x, self.residual), random)
        return replace(self, weight=weight, bias=bias)

    def sample(self) -> tuple[Tensor, Tensor]:
        y = ends(self.x, 64) @ self.weight.double().T + self.bias.double()
        added = 0 if self.residual is None else ends(self.residual, 64)
        apply = ACTIVATIONS[self.activation]
        return ends(self.out, 64), apply(y + added) if self.residual_first else apply(y) + added


@dataclass(frozen=True)
class Cublas:
    def bind(self, o: Operands) -> Launch:
        if o.activation is Activation.NONE:
            return partial(torch.addmm, o.bias, o.x, o.weight.T, out=o.out)
        gelu = o.activation is not Activation.RELU
        return partial(torch._addmm_activation, o.bias, o.x, o.weight.T, use_gelu=gelu, out=o.out)


@dataclass(frozen=True)
class CublasThenScale:
    def bind(self, o: Operands) -> Launch:
        wider = () if o.out.dtype == o.x.dtype else (o.out.dtype,)
        multiply = partial(torch.mm, o.x, o.weight.T, *wider, out=o.out)
        return in_turn(multiply, scale(o.out, o.out, None, o.bias, o.activation, o.residual))


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False

    def bind(self, o: Operands) -> Launch:
        """Rows that would overflow the grid, or 32-bit indices, go in further launches."""
        widest = max(o.weight.shape)
        step = min(_MAX_GRID, max(1, (2**31 - 1) // widest // self.rows - 1)) * self.rows
        pieces = []
        for rows in (slice(start, start + step) for start in range(0, len(o.x), step)):
            residual = None if o.residual is None else o.residual[rows]
            pieces.append(replace(o, out=o.out[rows], x=o.x[rows], residual=residual))
        return in_turn(*map(self._bind, pieces))

    def _bind(self, o: Operands) -> Launch:
        (rows, depth), columns = o.x.shape, len(o.weight)
        after = o.after if o.out.element_size() == 1 else None  # it is 1 otherwise
        rest = o.bias, o.residual, o.before, after, rows, columns, depth
        grid = (triton.cdiv(columns, self.columns), triton.cdiv(rows, self.rows))
        options = {
            "ACTIVATION": o.activation.name,
            "RESIDUAL_FIRST": o.adds_first,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }
        if not self.tma:
            return bind(_plain, grid, o.out, o.x, o.weight, *rest, **options)
        out = o.out  # A bulk store's buffer would leave no room for a second program on the SM.
        if o.residual is None:
            out = TensorDescriptor.from_tensor(o.out, [self.rows, self.columns])
        x = TensorDescriptor.from_tensor(o.x, [self.rows, self.depth])
        weight = TensorDescriptor.from_tensor(o.weight, [self.columns, self.depth])
        return bind(_tma, (grid[0] * grid[1],), out, x, weight, *rest, **options)


def candidates(o: Operands, allow_teams: bool = True) -> list[Candidate]:
    rows, half = len(o.x), o.x.dtype != torch.float32
    found: list[Candidate] = _of_cublas(o)
    if not half:
        return [*found, Tiles(16, 16, 64, 4, 2) if rows <= 64 else Tiles(64, 64, 32, 4, 2)]
    if rows <= 64:
        return [*found, Tiles(16, 32, 256, 4, 4), Tiles(16, 16, 512, 4, 3)]
    if rows <= 1024:
        return [*found, Tiles(64, 32, 128, 4, 4), Tiles(64, 64, 64, 4, 4)]
    aligned = o.x.shape[1] % 8 == 0 and o.out.shape[1] % 8 == 0
    if aligned and capabilities.of(o.x.device).bulk_copies:
        if len(o.weight) <= 64:
            return [*found, Tiles(128, 64, 64, 4, 3, tma=True)]
        if not o.is_plain:
            # It moves more bytes. Small tiles let the programs of an SM overlap that with work.
            return [
                *found,
                Tiles(128, 128, 64, 4, 3, tma=True),
                Tiles(128, 256, 64, 8, 4, tma=True),
                Tiles(64, 128, 64, 4, 3),
            ]
        if capabilities.of(o.x.device).warp_groups and allow_teams:
            return [*found, *gluon.teams(o)]
        return [*found, Tiles(128, 128, 64, 4, 3, tma=True)]
    return [*found, Tiles(128, 128, 32, 4, 4)]


def _of_cublas(o: Operands) -> list[Candidate]:
    fused = [Activation.NONE, Activation.RELU]
    if o.x.dtype != torch.float32:
        # cuBLAS has only the tanh form of GELU, which is within 5e-4 of the exact one: 16 bits
        # round by as much.
        fused += Activation.GELU, Activation.GELU_TANH
    elif torch.backends.cuda.matmul.fp32_precision == "tf32":  # the program may have set it
        return []
    if o.is_plain:
        return [Cublas()] if o.activation in fused else []
    in_order = o.residual is None or o.adds_first
    return [CublasThenScale()] if in_order and (o.x.is_cuda or o.out.dtype == o.x.dtype) else []


@triton.jit
def _plain(
    out, x, weight, bias, residual, before, after, rows, columns, depth,
    ACTIVATION: tl.constexpr, RESIDUAL_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    shift = tl.load(bias + column, column < columns)
    await_inputs(EARLY)
    index, inside = row * columns + column, (row < rows) & (column < columns)
    total = start_from(residual, index, inside, RESIDUAL_FIRST)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(x + row * depth + k[None, :], (row < rows) & (k[None, :] < depth), 0.0)
        b = tl.load(
            weight + column * depth + k[:, None], (column < columns) & (k[:, None] < depth), 0.0
        )
        total = tl.dot(a, b, total, input_precision="ieee")
    exact: tl.constexpr = out.dtype.element_ty == tl.float32
    y = _times(activate(_times(total, before) + shift, ACTIVATION, exact), after)
    _finish(out, residual, index, inside, y, RESIDUAL_FIRST)


@triton.jit
def _tma(
    out, x, weight, bias, residual, before, after, rows, columns, depth,
    ACTIVATION: tl.constexpr, RESIDUAL_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    tile, across = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    await_inputs(EARLY)
    row, first = tile // across * ROWS, tile % across * COLUMNS
    down, column = row + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    index, inside = down * columns + column, (down < rows) & (column < columns)
    total = start_from(residual, index, inside, RESIDUAL_FIRST)
    for k in range(tl.cdiv(depth, DEPTH)):
        total = tl.dot(x.load([row, k * DEPTH]), weight.load([first, k * DEPTH]).T, total)
    y = _times(total, before) + tl.load(bias + column, column < columns)
    y = _times(activate(y, ACTIVATION, False), after)
    if residual is None:
        out.store([row, first], y.to(out.dtype))
    else:
        _finish(out, residual, index, inside, y, RESIDUAL_FIRST)


@triton.jit
def _times(y, factor):
    if factor is not None:
        y *= tl.load(factor)
    return y


@triton.jit
def start_from(residual, index, inside, RESIDUAL_FIRST: tl.constexpr):
    if RESIDUAL_FIRST:
        total = tl.load(residual + index, inside, 0.0).to(tl.float32)
    else:
        total = tl.zeros(index.shape, tl.float32)
    return total


@triton.jit
def _finish(out, residual, index, inside, y, RESIDUAL_FIRST: tl.constexpr):
    if residual is not None and not RESIDUAL_FIRST:
        y += tl.load(residual + index, inside, 0.0).to(tl.float32)
    tl.store(out + index, y, inside)
