"""Softmax over each row, in fp32. It is bound by memory.

A program's rows stay in its registers. A row that is too wide for that is read twice, the second
time from cache: once for its peak and its sum together, and once for the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind

_NUMBERS, _WIDEST = 2048, 8192


def softmax(out: Tensor, x: Tensor, log: bool) -> Launch:
    rows, width = out.shape
    block = min(triton.next_power_of_2(width), _WIDEST)
    together = max(1, _NUMBERS // block)
    return bind(
        _softmax, (triton.cdiv(rows, together),), out, x, rows,
        LOG=log, WIDTH=width, ROWS=together, BLOCK=block, num_warps=4 if block <= _NUMBERS else 8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _softmax(
    out, x, rows, LOG: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    index = row * WIDTH + column
    await_inputs(EARLY)
    y = _read(x + index, (row < rows) & (column < WIDTH))
    peak = tl.maximum(tl.max(y, 1, keep_dims=True), -3e38)
    total = tl.sum(tl.exp(y - peak), 1, keep_dims=True)
    for start in range(BLOCK, WIDTH, BLOCK):
        more = _read(x + index + start, (row < rows) & (column + start < WIDTH))
        new_peak = tl.maximum(peak, tl.max(more, 1, keep_dims=True))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(more - new_peak), 1, keep_dims=True)
        peak = new_peak
    _write(out + index, y - peak, total, (row < rows) & (column < WIDTH), LOG)
    for start in range(BLOCK, WIDTH, BLOCK):
        inside = (row < rows) & (column + start < WIDTH)
        _write(out + index + start, _read(x + index + start, inside) - peak, total, inside, LOG)


@triton.jit
def _read(pointers, inside):
    return tl.load(pointers, inside, float("-inf")).to(tl.float32)


@triton.jit
def _write(pointers, y, total, inside, LOG: tl.constexpr):
    tl.store(pointers, y - tl.log(total) if LOG else tl.exp(y) * (1 / total), inside)
