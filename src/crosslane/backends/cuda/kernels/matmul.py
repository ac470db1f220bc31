"""Linear by a Matrix of any format, with its gate and its residual applied in fp32.

  matvec   for one or two rows, where the time is that of reading the weights. A program takes a
           few of their rows, so that even a small matrix has loads in flight on every SM.
  matmul   decodes a tile of weights and gives it to the Tensor Cores. Rows vary fastest over the
           grid, so the weights come from memory once.

Tiles with no live row skip the multiply: a step often picks one token of many. The tile sizes are
fixed, and fit the shared memory of every supported GPU: 99 KB, or 64 KiB in two stages.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.activation import activate
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.backends.cuda.kernels.matrix import Matrix, read_tile
from crosslane.program import Activation, Format

_FEW_ROWS = 2
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Epilogue:
    bias: Tensor
    activation: Activation
    gate: Tensor | None
    residual: Tensor | None


def matmul(
    out: Tensor,
    x: Tensor,
    matrices: list[Matrix],
    epilogue: Epilogue,
    live_rows: Tensor,
    dtype: torch.dtype,
) -> list[Launch]:
    """Each Matrix gives some of the columns. `dtype` is what the Tensor Cores multiply."""
    (rows, depth), launches, first = x.shape, [], 0
    for matrix in matrices:
        columns = len(matrix)
        y, bias, gate, residual = (
            None if whole is None else whole[..., first:]
            for whole in (out, epilogue.bias, epilogue.gate, epilogue.residual)
        )
        assert y is not None
        first += columns
        if rows <= _FEW_ROWS:
            kernel, (down, across, deep, warps, stages) = _matvec, _vector_tiles(matrix)
            options = {}
        else:
            kernel, (down, across, deep, warps, stages) = _matmul, _tiles(x, matrix, dtype)
            options = {"ROWS": down, "TYPE": _TYPES[dtype]}
        launch = bind(
            kernel, (triton.cdiv(rows, down) * triton.cdiv(columns, across),), y, x, *matrix.planes,
            bias, gate, residual, live_rows, rows, columns, out.shape[1],
            ACTIVATION=epilogue.activation.name, FORMAT=matrix.format.name, WIDTH=depth,
            COLUMNS=across, DEPTH=deep, num_warps=warps, num_stages=stages, **options,
        )  # fmt: skip
        launches.append(launch)
    return launches


_Tiles = tuple[int, int, int, int, int]  # rows, columns, depth, warps and stages


def _vector_tiles(matrix: Matrix) -> _Tiles:
    depth = min(triton.next_power_of_2(matrix.width), 2048)
    return 1, min(max(4096 // depth, 4), 64), depth, 8 if depth == 2048 else 4, 1


def _tiles(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> _Tiles:
    rows = len(x)
    if torch.float32 in (dtype, x.dtype):
        return (16, 32, 64, 4, 2) if rows <= 32 else (64, 64, 32, 4, 2)
    if rows <= 32:
        return 16, 16 if len(matrix) <= 4096 else 32, 256, 4, 3
    if rows <= 128:
        return 64, 32, 128, 4, 3
    if rows <= 512:
        return 64, 64, 64, 4, 4
    return 128, 128, 64, 8, 3 if matrix.format is Format.F32 else 2


@triton.jit(do_not_specialize=["rows"])
def _matvec(
    out, x, low, high, scales, subscales, bias, gate, residual, live_rows, rows, columns, stride,
    ACTIVATION: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) % rows
    column = tl.program_id(0) // rows * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < columns
    await_inputs(EARLY)
    products = tl.zeros((COLUMNS, DEPTH), tl.float32)
    for start in range(0, tl.where(row < tl.load(live_rows), WIDTH, 0), DEPTH):
        weights = read_tile(
            low, high, scales, subscales, column[:, None], inside[:, None], start,
            FORMAT, WIDTH, DEPTH,
        )  # fmt: skip
        k = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + row * WIDTH + k, k < WIDTH, 0.0)
        products += weights.to(tl.float32) * a.to(tl.float32)
    total = tl.sum(products, 1) + tl.load(bias + column, inside, 0.0)
    _finish(out, gate, residual, row * stride + column, inside, activate(total, ACTIVATION, True))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out, x, low, high, scales, subscales, bias, gate, residual, live_rows, rows, columns, stride,
    ACTIVATION: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr, TYPE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    down = tl.cdiv(rows, ROWS)
    first = tl.program_id(0) % down * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < columns
    await_inputs(EARLY)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.where(first < tl.load(live_rows), WIDTH, 0), DEPTH):
        weights = read_tile(
            low, high, scales, subscales, column[:, None], inside[:, None], start,
            FORMAT, WIDTH, DEPTH,
        )  # fmt: skip
        k = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + row * WIDTH + k, (row < rows) & (k < WIDTH), 0.0)
        total = tl.dot(a.to(TYPE), tl.trans(weights.to(TYPE)), total, input_precision="ieee")
    total += tl.load(bias + column, inside, 0.0)[None, :]
    y = activate(total, ACTIVATION, tl.float32 == TYPE)
    _finish(out, gate, residual, row * stride + column[None, :], (row < rows) & inside[None, :], y)


@triton.jit
def _finish(out, gate, residual, index, inside, y):
    if gate is not None:
        y *= tl.load(gate + index, inside, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + index, inside, 0.0).to(tl.float32)
    tl.store(out + index, y, inside)
