"""WindowPool, and how a window finds its taps. It is bound by memory.

A program takes neighbouring output pixels and a run of their channels, so loads are coalesced and
the taps that windows share come from cache. A window as large as the grid has few outputs and many
taps, so there a program takes one item, and many taps at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.program import Pooling, Window

GEOMETRY = ["rows", "out_height", "out_width", "height", "width", "down", "across", "top", "left"]

_NUMBERS = 2048  # in a tile


def geometry(out: Tensor, x: Tensor, window: Window) -> tuple[int, ...]:
    """The arguments that GEOMETRY names, and then the gaps between taps."""
    grids = *out.shape[1:3], *x.shape[1:3]
    return out.shape[:3].numel(), *grids, *window.stride, *window.padding[:2], *window.dilation


def tile_of(out: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the tile of a kernel that is bound by memory."""
    width = out.shape[-1]
    columns = min(triton.next_power_of_2(width), 64)
    rows = _NUMBERS // columns
    grid = triton.cdiv(out.numel() // width, rows), triton.cdiv(width, columns)
    return grid, {"ROWS": rows, "COLUMNS": columns}


def window_pool(
    out: Tensor, x: Tensor, window: Window, mode: Pooling, counts_padding: bool
) -> Launch:
    """Both are [items, height, width, channels]."""
    grid, tile = tile_of(out)
    options = {"MAX": mode is Pooling.MAX, "CHANNELS": x.shape[3], **tile}
    if window.size == x.shape[1:3] and window.dilation == (1, 1) and not any(window.padding):
        return bind(_whole, (len(x), grid[1]), out, x, window.taps, **options)
    return bind(
        _window_pool, grid, out, x, *geometry(out, x, window), *window.size,
        COUNTS_PADDING=bool(counts_padding), **options,
    )  # fmt: skip


@triton.jit
def corners(row, out_height, out_width, down, across, top, left):
    """The item of each output pixel, and where its first tap is."""
    line = row // out_width
    item = (line // out_height).to(tl.int64)
    return item, line % out_height * down - top, row % out_width * across - left


@triton.jit
def read_tap(
    x, item, y, at, height, width, channel, live, OTHER: tl.constexpr, CHANNELS: tl.constexpr
):
    inside = (y >= 0) & (y < height) & (at >= 0) & (at < width)
    pixel = x + ((item * height + y) * width + at) * CHANNELS
    return tl.load(pixel + channel, inside & live, OTHER).to(tl.float32), inside


@triton.jit
def _fold(a, b, MAX: tl.constexpr):
    return tl.maximum(a, b, tl.PropagateNan.ALL) if MAX else a + b


@triton.jit(do_not_specialize=GEOMETRY)
def _window_pool(
    out, x, rows, out_height, out_width, height, width, down, across, top, left, gap_down,
    gap_across, tall, broad, COUNTS_PADDING: tl.constexpr, MAX: tl.constexpr,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    NOTHING: tl.constexpr = float("-inf") if MAX else 0.0
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < CHANNELS)
    item, y0, x0 = corners(row, out_height, out_width, down, across, top, left)
    folded, count = tl.full((ROWS, COLUMNS), NOTHING, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    await_inputs(EARLY)
    for i in range(tall):
        for j in range(broad):
            y, at = y0 + i * gap_down, x0 + j * gap_across
            tap, inside = read_tap(x, item, y, at, height, width, column, live, NOTHING, CHANNELS)
            folded = _fold(folded, tap, MAX)
            count += 1.0 if COUNTS_PADDING else inside.to(tl.float32)
    tl.store(out + row.to(tl.int64) * CHANNELS + column, folded if MAX else folded / count, live)


@triton.jit(do_not_specialize=["taps"])
def _whole(
    out, x, taps, MAX: tl.constexpr,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    NOTHING: tl.constexpr = float("-inf") if MAX else 0.0
    item, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    folded = tl.full((ROWS, COLUMNS), NOTHING, tl.float32)
    await_inputs(EARLY)
    for start in range(0, taps, ROWS):
        tap = start + tl.arange(0, ROWS)[:, None]
        live = (tap < taps) & (column[None, :] < CHANNELS)
        y = tl.load(x + (item * taps + tap) * CHANNELS + column[None, :], live, NOTHING)
        folded = _fold(folded, y.to(tl.float32), MAX)
    if MAX:  # max alone loses a NaN
        result = tl.max(folded, 0) + tl.sum(tl.where(folded == folded, 0.0, folded), 0)
    else:
        result = tl.sum(folded, 0) / taps
    tl.store(out + item * CHANNELS + column, result, column < CHANNELS)
