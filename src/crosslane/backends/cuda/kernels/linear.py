"""Linear: x @ weight.T, with the bias and the activation applied before the tile leaves registers.

There are three kinds of candidate, and tuning.py keeps the fastest for each shape:

  cublas   the vendor's GEMM, where it has the activation as an epilogue
  plain    pointer loads; narrow, deep tiles spread a query's weights over the whole GPU
  tma      Hopper's bulk copies, for large batches: one program for each tile, or for each SM

Columns vary fastest over the grid, so a block of x is read from memory once and then from L2.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosslane.backends.cuda.kernels.launch import (
    Launch,
    await_inputs,
    bind,
    is_hopper_or_later,
    multiprocessors,
)
from crosslane.program import Activation


@dataclass(frozen=True)
class Operands:
    out: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor
    activation: Activation


@dataclass(frozen=True)
class Cublas:
    def bind(self, o: Operands) -> Launch:
        if o.activation is Activation.NONE:
            return partial(torch.addmm, o.bias, o.x, o.weight.T, out=o.out)
        gelu = o.activation is not Activation.RELU
        return partial(torch._addmm_activation, o.bias, o.x, o.weight.T, use_gelu=gelu, out=o.out)


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    persistent: bool = False

    def bind(self, o: Operands) -> Launch:
        (rows, depth), columns = o.x.shape, len(o.weight)
        grid = (triton.cdiv(columns, self.columns), triton.cdiv(rows, self.rows))
        options = {
            "ACTIVATION": o.activation.name,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }
        if not self.tma:
            return bind(_plain, grid, o.out, o.x, o.weight, o.bias, rows, columns, depth, **options)
        out = TensorDescriptor.from_tensor(o.out, [self.rows, self.columns])
        x = TensorDescriptor.from_tensor(o.x, [self.rows, self.depth])
        weight = TensorDescriptor.from_tensor(o.weight, [self.columns, self.depth])
        options["PERSISTENT"] = self.persistent
        programs = grid[0] * grid[1]
        if self.persistent:
            programs = min(programs, multiprocessors(o.x.device))
        return bind(_tma, (programs,), out, x, weight, o.bias, rows, columns, depth, **options)


Candidate = Cublas | Tiles


def candidates(o: Operands) -> list[Candidate]:
    rows, half = len(o.x), o.x.dtype != torch.float32
    found: list[Candidate] = [Cublas()] if _cublas_applies(o) else []
    if not half:
        return [*found, Tiles(16, 16, 64, 4, 2) if rows <= 64 else Tiles(64, 64, 32, 4, 2)]
    if rows <= 64:
        return [*found, Tiles(16, 32, 256, 4, 4), Tiles(16, 16, 512, 4, 3)]
    if rows <= 1024:
        return [*found, Tiles(64, 32, 128, 4, 4), Tiles(64, 64, 64, 4, 4)]
    aligned = o.x.shape[1] % 8 == 0 and o.out.shape[1] % 8 == 0
    if aligned and is_hopper_or_later(o.x.device):
        return [
            *found,
            Tiles(128, 128, 64, 4, 3, tma=True),
            Tiles(128, 256, 64, 8, 3, tma=True, persistent=True),
        ]
    return [*found, Tiles(128, 128, 32, 4, 4)]


def _cublas_applies(o: Operands) -> bool:
    if o.x.dtype == torch.float32:
        exact = torch.backends.cuda.matmul.fp32_precision != "tf32"  # the program may have set it
        return exact and o.activation in (Activation.NONE, Activation.RELU)
    # cuBLAS has only the tanh form of GELU, which is within 5e-4 of the exact one: 16 bits round
    # by as much.
    return o.activation not in (Activation.SILU, Activation.TANH)


@triton.jit
def _plain(
    out, x, weight, bias, rows, columns, depth, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    shift = tl.load(bias + column, column < columns)
    await_inputs(EARLY)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(x + row * depth + k[None, :], (row < rows) & (k[None, :] < depth), 0.0)
        b = tl.load(
            weight + column * depth + k[:, None], (column < columns) & (k[:, None] < depth), 0.0
        )
        total = tl.dot(a, b, total, input_precision="ieee")
    y = activate(total + shift, ACTIVATION, out.dtype.element_ty == tl.float32)
    tl.store(out + row * columns + column, y, (row < rows) & (column < columns))


@triton.jit
def _tma(
    out, x, weight, bias, rows, columns, depth, ACTIVATION: tl.constexpr, PERSISTENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(columns, COLUMNS)
    await_inputs(EARLY)
    for tile in tl.range(
        tl.program_id(0), across * tl.cdiv(rows, ROWS), tl.num_programs(0), flatten=PERSISTENT
    ):
        row, first = tile // across * ROWS, tile % across * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(depth, DEPTH)):
            total = tl.dot(x.load([row, k * DEPTH]), weight.load([first, k * DEPTH]).T, total)
        column = first + tl.arange(0, COLUMNS)[None, :]
        y = activate(total + tl.load(bias + column, column < columns), ACTIVATION, False)
        out.store([row, first], y.to(out.dtype))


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
    return x
