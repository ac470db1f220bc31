"""The ops that move an item's numbers about: Feed, Patches and Join. All are bound by memory.

Each takes its output as flat, so that stores are wide whatever the width.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind

_BLOCK = 1024


def feed(
    out: Tensor, items: Tensor, planar: bool, scale: Tensor, shift: Tensor, live_items: Tensor
) -> Launch:
    """`items` is this Feed's columns of the batch. Those past the live count are read as zeros."""
    count, size = items.shape
    return bind(
        _feed, (count * triton.cdiv(size, _BLOCK),), out, items, scale, shift, live_items,
        items.stride(0), PLANAR=planar, SIZE=size, WIDTH=len(scale), BLOCK=_BLOCK,
    )  # fmt: skip


def patches(out: Tensor, x: Tensor, table: Tensor) -> Launch:
    count = len(out) // len(table)
    sizes = {"SIZE": table.numel(), "OWN": x.numel() // count, "BLOCK": _BLOCK}
    return bind(_patches, (count * triton.cdiv(table.numel(), _BLOCK),), out, x, table, **sizes)


def join(out: Tensor, parts: list[Tensor]) -> list[Launch]:
    places = out.split([part.shape[1] for part in parts], 1)
    return [
        bind(
            _join, (triton.cdiv(part.numel(), _BLOCK),), place, part, part.numel(), out.shape[1],
            WIDTH=part.shape[1], BLOCK=_BLOCK,
        )
        for place, part in zip(places, parts, strict=True)
    ]  # fmt: skip


@triton.jit
def _place(SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """This program's item, and its numbers within that."""
    blocks = (SIZE + BLOCK - 1) // BLOCK
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _feed(
    out, items, scale, shift, live_items, stride, PLANAR: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    item, index = _place(SIZE, BLOCK)
    column = index % WIDTH
    at = column * (SIZE // WIDTH) + index // WIDTH if PLANAR else index
    await_inputs(EARLY)
    live = index < tl.where(item < tl.load(live_items), SIZE, 0)
    y = tl.load(items + item.to(tl.int64) * stride + at, live, 0).to(tl.float32)
    y = y * tl.load(scale + column) + tl.load(shift + column)
    tl.store(out + item * SIZE + index, y, index < SIZE)


@triton.jit
def _patches(
    out, x, table, SIZE: tl.constexpr, OWN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    item, index = _place(SIZE, BLOCK)
    y = tl.load(table + index, index < SIZE)
    await_inputs(EARLY)
    at = index - (SIZE - OWN)
    y += tl.load(x + item * OWN + at, (at >= 0) & (index < SIZE), 0.0).to(tl.float32)
    tl.store(out + item * SIZE + index, y, index < SIZE)


@triton.jit
def _join(out, x, size, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    y = tl.load(x + index, index < size)
    tl.store(out + index // WIDTH * stride + index % WIDTH, y, index < size)
