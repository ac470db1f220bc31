"""Lookup and Pick: some rows of a matrix, by their indices. Rows past the live count are zeros."""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.backends.cuda.kernels.matrix import Matrix, read_tile

_ROWS, _DEPTH = 8, 512


def gather(out: Tensor, matrix: Matrix, indices: Tensor, live_rows: Tensor) -> Launch:
    rows, width = out.shape
    return bind(
        _gather, (triton.cdiv(rows, _ROWS), triton.cdiv(width, _DEPTH)), out, *matrix.planes,
        indices, live_rows, rows, FORMAT=matrix.format.name, WIDTH=width, ROWS=_ROWS, DEPTH=_DEPTH,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _gather(
    out, low, high, scales, subscales, indices, live_rows, rows, FORMAT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(1) * DEPTH
    column = start + tl.arange(0, DEPTH)[None, :]
    await_inputs(EARLY)
    live = row < tl.load(live_rows)
    index = tl.load(indices + row, live, 0)
    tile = read_tile(low, high, scales, subscales, index, live, start, FORMAT, WIDTH, DEPTH)
    tl.store(out + row * WIDTH + column, tile, (row < rows) & (column < WIDTH))
