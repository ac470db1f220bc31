"""Scale: activation(x * scale + shift + residual) * gate, in fp32, in one pass over memory.

The tensors are taken as flat, so any width gets 16-byte loads, two of each input for a thread.
Only the last program has a mask, which would otherwise narrow the loads of an odd size.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.activation import activate
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, block_of, is_wide
from crosslane.program import Activation

_BYTES = 4096


def scale(
    out: Tensor,
    x: Tensor,
    factor: Tensor | float | None = None,
    shift: Tensor | float | None = None,
    activation: Activation = Activation.NONE,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Launch:
    """All are contiguous, of any float type, and `out` may be one of the others.

    `factor` and `shift` are one number, or one for each column. A small `gate` has a row an item.
    """
    size, block = out.numel(), _BYTES // x.element_size()
    factors, shifts = isinstance(factor, Tensor), isinstance(shift, Tensor)
    shared = gate is not None and gate.numel() < size
    width = out.shape[-1] if factors or shifts or shared else 1
    item = size // gate.numel() * width if gate is not None and shared else None
    return bind(
        _scale, (triton.cdiv(size, block),), out, x, factor, shift, residual, gate, size,
        ACTIVATION=activation.name, FACTORS=factors, SHIFTS=shifts, WIDTH=width, ITEM=item,
        BLOCK=block, WIDE=is_wide(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["size"])
def _scale(
    out, x, factor, shift, residual, gate, size, ACTIVATION: tl.constexpr,
    FACTORS: tl.constexpr, SHIFTS: tl.constexpr, WIDTH: tl.constexpr, ITEM: tl.constexpr,
    BLOCK: tl.constexpr, WIDE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    start = block_of(WIDE) * BLOCK
    index = start + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    if start + BLOCK <= size:
        _apply(
            out, x, factor, shift, residual, gate, index, None,
            ACTIVATION, FACTORS, SHIFTS, WIDTH, ITEM,
        )  # fmt: skip
    else:
        _apply(
            out, x, factor, shift, residual, gate, index, index < size,
            ACTIVATION, FACTORS, SHIFTS, WIDTH, ITEM,
        )  # fmt: skip


@triton.jit
def _apply(
    out, x, factor, shift, residual, gate, index, inside, ACTIVATION: tl.constexpr,
    FACTORS: tl.constexpr, SHIFTS: tl.constexpr, WIDTH: tl.constexpr, ITEM: tl.constexpr,
):  # fmt: skip
    column = index % WIDTH
    y = tl.load(x + index, inside).to(tl.float32)
    if factor is not None:
        y *= tl.load(factor + column).to(tl.float32) if FACTORS else factor
    if shift is not None:
        y += tl.load(shift + column).to(tl.float32) if SHIFTS else shift
    if residual is not None:
        y += tl.load(residual + index, inside).to(tl.float32)
    y = activate(y, ACTIVATION, out.dtype.element_ty == tl.float32)
    if gate is not None:
        at = index if ITEM is None else index // ITEM * WIDTH + column
        y *= tl.load(gate + at, inside).to(tl.float32)
    tl.store(out + index, y, inside)
