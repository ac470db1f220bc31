"""Embed: the sum of one row from each of three tables, a few tokens to a program.

Rows past the live count become zeros. Later ops compute on them, but no live row reads one.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind

_ROWS = 4


def embed(out: Tensor, tables: list[Tensor], tokens: Tensor, counts: Tensor) -> Launch:
    rows, width = out.shape
    together = min(rows, _ROWS)
    shape = {"WIDTH": width, "ROWS": together, "BLOCK": triton.next_power_of_2(width)}
    return bind(_embed, (rows // together,), out, *tables, tokens, counts, rows, **shape)


@triton.jit
def _embed(
    out, words, types, positions, tokens, counts, bucket,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    await_inputs(EARLY)
    live = (row < tl.load(counts)) & (column < WIDTH)
    total = _look_up(words, tokens + row, column, live, WIDTH)
    total += _look_up(types, tokens + bucket + row, column, live, WIDTH)
    total += _look_up(positions, tokens + 2 * bucket + row, column, live, WIDTH)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


@triton.jit
def _look_up(table, indices, column, live, WIDTH: tl.constexpr):
    index = tl.load(indices).to(tl.int64)
    return tl.load(table + index * WIDTH + column, live, 0.0).to(tl.float32)
