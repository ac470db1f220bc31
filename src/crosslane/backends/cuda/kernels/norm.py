"""Norm: add the residual and normalize, in fp32, with each row in the registers of one warp.

It is bound by memory: each input is read once, and a warp's sums need no shared memory. RMS
norms are those of decoders, whose rows are wide and often few, so each row gets a whole program.
The last rows go first: the Linear before has left them in L2, and the one after starts at the top.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, block_of, is_wide

_ROWS = 4
_WIDEST_IN_WARP = 4096


def norm(
    out: Tensor,
    precise_copy: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
    factor: float | None = None,
) -> Launch:
    """`factor` is for `out` alone."""
    rows, width = out.shape
    together = math.gcd(rows, _ROWS) if centred and width <= _WIDEST_IN_WARP else 1
    return bind(
        _norm, (rows // together,), out, precise_copy, x, residual, weight, bias, epsilon, factor,
        CENTRED=centred, WIDTH=width, ROWS=together, BLOCK=triton.next_power_of_2(width),
        WIDE=is_wide(out), num_warps=4 if width <= 4 * _WIDEST_IN_WARP else 16,
    )  # fmt: skip


@triton.jit
def _norm(
    out, precise_copy, x, residual, weight, bias, epsilon, factor,
    CENTRED: tl.constexpr, WIDE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    block = tl.num_programs(0) - 1 - block_of(WIDE)
    index = (block * ROWS + tl.arange(0, ROWS)[:, None]) * WIDTH + column
    gain = 1.0 if weight is None else tl.load(weight + column, inside)
    shift = 0.0 if bias is None else tl.load(bias + column, inside)
    await_inputs(EARLY)
    y = tl.load(x + index, inside, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + index, inside, 0.0).to(tl.float32)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + epsilon) * gain + shift
    tl.store(out + index, y if factor is None else y * factor, inside)
    if precise_copy is not None:
        tl.store(precise_copy + index, y, inside)
