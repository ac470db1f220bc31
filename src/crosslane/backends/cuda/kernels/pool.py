"""Pool: fold each sequence's rows into one fp32 row. Every mode but MAX is a weighted sum.

A program takes 128 columns, 32 rows at a time, and walks the sequences.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.program import Pooling

_ROWS, _COLUMNS = 32, 128


def pool(out: Tensor, x: Tensor, mode: Pooling, offsets: Tensor, counts: Tensor) -> Launch:
    """`out` may be some columns of a wider matrix."""
    width = x.shape[1]
    grid = (min(len(out), 512), triton.cdiv(width, _COLUMNS))
    shape = {"WIDTH": width, "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    return bind(_pool, grid, out, x, offsets, counts, out.stride(0), MODE=mode.name, **shape)


@triton.jit
def _pool(
    out, x, offsets, counts, out_stride, MODE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(EARLY)
    for sequence in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        first, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
        begin = tl.minimum(first + tl.load(counts + 3), end - 1)
        if MODE == "FIRST":
            end = begin + 1
        if MODE == "LAST":
            begin = end - 1

        inside = column[None, :] < WIDTH
        folded = fold(x, column[None, :], inside, begin, end, first, WIDTH, MODE, ROWS, COLUMNS)
        count = (end - begin).to(tl.float32)
        if MODE == "MAX":
            result = tl.max(folded, 0) + tl.sum(folded * 0.0, 0)  # max alone loses a NaN
        elif MODE == "WEIGHTED_MEAN":
            result = tl.sum(folded, 0) / (count * (begin + end + 1 - 2 * first) / 2)
        elif MODE == "MEAN_SQRT":
            result = tl.sum(folded, 0) / tl.sqrt(count)
        else:
            result = tl.sum(folded, 0) / count
        tl.store(out + sequence * out_stride + column, result, column < WIDTH)


@triton.jit
def fold(
    x, column, inside, begin, end, first, stride,
    MODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some rows, folded into one tile of fp32. The sequence starts at `first`."""
    folded = tl.full((ROWS, COLUMNS), -3e38 if MODE == "MAX" else 0.0, tl.float32)
    for start in range(begin, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        live = (row < end) & inside
        y = tl.load(x + row * stride + column, live, 0.0).to(tl.float32)
        if MODE == "MAX":
            folded = tl.where(live, tl.maximum(folded, y, tl.PropagateNan.ALL), folded)
        elif MODE == "WEIGHTED_MEAN":
            folded += y * (row - first + 1)
        else:
            folded += y
    return folded
