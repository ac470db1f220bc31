"""Linear by a Matrix of any format, with its gate and its residual applied in fp32.

There are three kinds of candidate, and tuning.py keeps the fastest for each shape:

  Vector   for one or two rows, where the time is that of reading the weights. A program takes a
           few of their rows, and asks for the first tile while the kernel before it still runs.
  Tiles    decodes a tile of weights and gives it to the Tensor Cores. Rows vary fastest over the
           grid, so the weights come from memory once. Where that makes too few programs, the depth
           is split, and a second kernel adds the parts in a fixed order.
  Cublas   for weights that are not quantized. The same second kernel finishes it in place.

Our tiles with no live row skip the multiply: a step often picks one token of many. They all fit
the shared memory of every supported GPU: 99 KB, or 64 KiB in two stages.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.activation import ACTIVATIONS, activate
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, in_turn
from crosslane.backends.cuda.kernels.matrix import (
    SHRINK,
    Matrix,
    read_packed,
    read_tile,
    times_vector,
)
from crosslane.backends.cuda.kernels.operands import Candidate, ends
from crosslane.backends.cuda.kernels.trial_matrix import copies_of, decoded, random_like
from crosslane.program import Activation, Format

_VECTOR, _FEW, _SOME, _MANY = 2, 32, 128, 512  # rows. The buckets up to each share a choice.
_NARROW = 4096  # columns, up to which wide tiles would leave SMs idle
_DEEP = 1024  # the least depth that is split
_PARTS = 4
_BLOCK = 1024
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def parts_floats(rows: int, depth: int, columns: int) -> int:
    """The scratch that a multiply of at most this size may need."""
    return _PARTS * min(rows, _SOME) * min(columns, _NARROW) if depth >= _DEEP else 0


@dataclass(frozen=True)
class Operands:
    """`out`, `gate` and `residual` may be the same columns of wider tensors."""

    out: Tensor
    x: Tensor
    matrix: Matrix
    bias: Tensor
    activation: Activation
    gate: Tensor | None
    residual: Tensor | None
    live_rows: Tensor
    scratch: Tensor
    dtype: torch.dtype  # what the Tensor Cores multiply

    def part(self, matrix: Matrix, first: int = 0) -> Self:
        """The columns from `first` that this Matrix gives."""
        own = slice(first, first + len(matrix))
        gate, residual = (None if t is None else t[:, own] for t in (self.gate, self.residual))
        out, bias = self.out[:, own], self.bias[own]
        return replace(self, out=out, matrix=matrix, bias=bias, gate=gate, residual=residual)

    @property
    def shape(self) -> str:
        """It leaves the epilogue out, so that an MLP's two first multiplies are tuned once."""
        rows, depth = self.x.shape
        most = next((n for n in (_VECTOR, _FEW, _SOME, _MANY, 4 * _MANY) if rows <= n), "more")
        shape = f"matmul {most}x{depth}x{len(self.matrix)} {self.matrix.format.name}"
        return f"{shape} {self.x.dtype} in {self.dtype} to {self.out.dtype}"

    def candidates(self) -> list[Candidate]:
        rows, dense = len(self.x), self.matrix.format is Format.F32
        if rows <= _VECTOR and dense:
            return [Vector(8192, 2048, 8), Vector(4096, 4096, 4), Vector(8192, 1024, 4)]
        if rows <= _VECTOR:
            return [Vector(8192, 2048, 2), Vector(16384, 2048, 4), Vector(32768, 8192, 8)]
        if torch.float32 in (self.dtype, self.x.dtype):
            return [Tiles(16, 32, 64, 4, 2) if rows <= _FEW else Tiles(64, 64, 32, 4, 2)]
        found: list[Candidate]
        if rows > _SOME:
            found = [Tiles(128, 128, 64, 8, 3 if dense else 2), Tiles(64, 64, 64, 4, 4)]
        else:
            if rows <= _FEW:
                thin, middle, wide = (Tiles(16, n, 256, 4, 3 - (n > 32)) for n in (16, 32, 64))
            else:
                thin, middle, wide = (Tiles(64, n, 128, 4, 4 - (n > 32)) for n in (16, 32, 64))
            if len(self.matrix) > _NARROW:
                found = [middle, wide]
            else:
                found = [thin, replace(wide, parts=_PARTS) if self.x.shape[1] >= _DEEP else middle]
        # On a host, PyTorch cannot multiply into a wider type.
        fits = self.x.is_cuda or self.out.dtype == self.dtype
        return [*found, Cublas()] if dense and fits else found

    def randomized(self, random: torch.Generator) -> Self:
        for each in (self.x, self.gate, self.residual):
            if each is not None:
                each.normal_(generator=random)
        trial = self.part(random_like(self.matrix, random))
        bias = torch.empty_like(trial.bias).normal_(generator=random)
        return replace(trial, bias=bias, live_rows=self.live_rows.new_full((1,), len(self.x)))

    def cold(self) -> list[Self]:
        """A step reads each weight once, from memory."""
        return [replace(self, matrix=matrix) for matrix in copies_of(self.matrix)]

    def sample(self) -> tuple[Tensor, Tensor]:
        """Only the corners, since a whole Matrix in fp64 may not fit."""
        columns = ends(torch.arange(len(self.matrix), device=self.x.device), 32).long()
        y = ends(self.x, 64) @ decoded(self.matrix, columns).T + self.bias[columns]
        y = ACTIVATIONS[self.activation](y)
        if self.gate is not None:
            y *= ends(self.gate[:, columns], 64)
        if self.residual is not None:
            y += ends(self.residual[:, columns], 64)
        return ends(self.out[:, columns], 64), y


@dataclass(frozen=True)
class Vector:
    weights: int  # in a tile
    depth: int  # the most
    warps: int

    def bind(self, o: Operands) -> Launch:
        depth = min(triton.next_power_of_2(o.matrix.width), self.depth)
        columns = min(self.weights // depth, 64)
        grid = (len(o.x) * triton.cdiv(len(o.matrix), columns),)
        options = {"COLUMNS": columns, "DEPTH": depth, "num_warps": self.warps, "num_stages": 1}
        return _multiply(_matvec, grid, o, o.bias, **options)


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int = 1  # of the depth

    def bind(self, o: Operands) -> Launch:
        rows, columns = o.out.shape
        grid = triton.cdiv(rows, self.rows) * triton.cdiv(columns, self.columns), self.parts
        multiply = partial(
            _multiply, _matmul, grid, TYPE=_TYPES[o.dtype], ROWS=self.rows, COLUMNS=self.columns,
            DEPTH=self.depth, PARTS=self.parts, num_warps=self.warps, num_stages=self.stages,
        )  # fmt: skip
        if self.parts == 1:
            return multiply(o, o.bias)
        parts = o.scratch[: self.parts * rows * columns].view(self.parts, rows, columns)
        bare = replace(o, out=parts[0], activation=Activation.NONE, gate=None, residual=None)
        return in_turn(multiply(bare, None), _add_up(o, parts))


@dataclass(frozen=True)
class Cublas:
    def bind(self, o: Operands) -> Launch:
        wider = () if o.out.dtype == o.x.dtype else (o.out.dtype,)
        multiply = partial(torch.mm, o.x, o.matrix.low.T, *wider, out=o.out)
        return in_turn(multiply, _add_up(o, o.out[None]))


def _multiply(
    kernel: Any, grid: tuple[int, ...], o: Operands, bias: Tensor | None, **options: Any
) -> Launch:
    return bind(
        kernel, grid, o.out, o.x, *o.matrix.planes, bias, o.gate, o.residual, o.live_rows,
        *o.out.shape, o.out.stride(0), ACTIVATION=o.activation.name, FORMAT=o.matrix.format.name,
        WIDTH=o.matrix.width, **options,
    )  # fmt: skip


def _add_up(o: Operands, parts: Tensor) -> Launch:
    rows, columns = o.out.shape
    return bind(
        _sum, (rows, triton.cdiv(columns, _BLOCK)), o.out, parts, o.bias, o.gate, o.residual,
        columns, o.out.stride(0), parts.stride(1),
        ACTIVATION=o.activation.name, PARTS=len(parts), BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _matvec(
    out, x, low, high, scales, subscales, bias, gate, residual, live_rows, rows, columns, stride,
    ACTIVATION: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) % rows
    column = tl.program_id(0) // rows * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < columns
    shift = tl.load(bias + column, inside, 0.0)
    weights = read_packed(
        low, high, scales, subscales, column[:, None], inside[:, None], 0, FORMAT, WIDTH, DEPTH
    )
    await_inputs(EARLY)
    k, live = tl.arange(0, DEPTH), row < tl.load(live_rows)
    a = tl.where(live, tl.load(x + row * WIDTH + k, k < WIDTH, 0.0), 0.0)
    products = times_vector(weights, a.to(tl.float32), FORMAT)
    for start in range(DEPTH, tl.where(live, WIDTH, 0) if WIDTH > DEPTH else 0, DEPTH):
        weights = read_packed(
            low, high, scales, subscales, column[:, None], inside[:, None], start,
            FORMAT, WIDTH, DEPTH,
        )  # fmt: skip
        more = tl.load(x + row * WIDTH + start + k, start + k < WIDTH, 0.0)
        products += times_vector(weights, more.to(tl.float32), FORMAT)
    total = tl.sum(products, 1) * (1.0 if FORMAT == "F32" else 1 / SHRINK) + shift
    _finish(out, gate, residual, row * stride + column, inside, activate(total, ACTIVATION, True))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out, x, low, high, scales, subscales, bias, gate, residual, live_rows, rows, columns, stride,
    ACTIVATION: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr, TYPE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    down = tl.cdiv(rows, ROWS)
    first = tl.program_id(0) % down * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < columns
    part = tl.program_id(1) if PARTS > 1 else 0
    tiles: tl.constexpr = (WIDTH + PARTS * DEPTH - 1) // (PARTS * DEPTH)
    await_inputs(EARLY)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.where(first < tl.load(live_rows), tiles, 0)):
        start = (part * tiles + tile) * DEPTH
        weights = read_tile(
            low, high, scales, subscales, column[:, None], inside[:, None], start,
            FORMAT, WIDTH, DEPTH,
        )  # fmt: skip
        k = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + row * WIDTH + k, (row < rows) & (k < WIDTH), 0.0)
        total = tl.dot(a.to(TYPE), tl.trans(weights.to(TYPE)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, inside, 0.0)[None, :]
    y = activate(total, ACTIVATION, tl.float32 == TYPE)
    index = (part * rows + row) * stride + column[None, :]
    _finish(out, gate, residual, index, (row < rows) & inside[None, :], y)


@triton.jit
def _sum(
    out, parts, bias, gate, residual, columns, stride, parts_stride,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    total = tl.load(bias + column, inside, 0.0)
    await_inputs(EARLY)
    for part in tl.static_range(PARTS):
        index = (part * tl.num_programs(0) + row) * parts_stride + column
        total += tl.load(parts + index, inside, 0.0).to(tl.float32)
    _finish(out, gate, residual, row * stride + column, inside, activate(total, ACTIVATION, False))


@triton.jit
def _finish(out, gate, residual, index, inside, y):
    if gate is not None:
        y *= tl.load(gate + index, inside, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + index, inside, 0.0).to(tl.float32)
    tl.store(out + index, y, inside)
