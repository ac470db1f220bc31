"""What single ops need beyond a Program's kernels: a parallel sum, and attention's tiles."""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.backends.cuda.kernels.pool import fold

_TILE = 4096  # numbers, so that each thread has several 16-byte loads in flight
_PROGRAMS = 4096  # several waves on any GPU. It is fixed, so that the order of a sum is too.
_LEAST_TILES = 4  # for a program, before a second pass is worth its launch
_SLOTS = 128


def _tile_of(x: Tensor) -> tuple[int, int]:
    """Rows and columns. Whichever of them is contiguous gets first call on the tile."""
    rows, columns = map(triton.next_power_of_2, x.shape[1:])
    if x.stride(1) == 1:
        rows = min(rows, _TILE)
        return rows, min(columns, _TILE // rows)
    columns = min(columns, max(128, _TILE // rows))
    return min(rows, _TILE // columns), columns


def sum_runs(x: Tensor) -> int:
    """How many runs to cut the middle dimension into."""
    (before, length, after), (rows, columns) = x.shape, _tile_of(x)
    wanted = _PROGRAMS // (before * triton.cdiv(after, columns))
    return int(max(1, min(wanted, length // (rows * _LEAST_TILES))))


def partial_sums(out: Tensor, x: Tensor) -> Launch:
    """`out` is [before, runs, after], and `x` [before, length, after]. Both have any strides."""
    (before, length, after), runs, (rows, columns) = x.shape, out.shape[1], _tile_of(x)
    run = triton.cdiv(triton.cdiv(length, runs), rows) * rows
    # Triton must know that a stride is aligned, even one that is never taken.
    strides = (step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True))
    grid = (before * runs * triton.cdiv(after, columns),)
    return bind(
        _sum, grid, out, x, length, after, runs, run, *out.stride(), *strides,
        ROWS=rows, COLUMNS=columns, num_warps=8 if rows * columns == _TILE else 4,
    )  # fmt: skip


def list_tiles(
    tiles: Tensor, counts: Tensor, offsets: Tensor, tokens: int, tile_rows: int
) -> Launch:
    """What `staging.py` does on the host. It needs `len(offsets) + tokens // tile_rows` slots."""
    slots, sequences = tiles.shape[1], len(offsets) - 1
    return bind(
        _list_tiles, (triton.cdiv(slots, _SLOTS),), tiles, counts, offsets, slots, sequences,
        sequences.bit_length(), tokens, QUERIES=tile_rows, SLOTS=_SLOTS,
    )  # fmt: skip


@triton.jit
def _sum(
    out, x, length, after, runs, run, out_outer, out_run, out_column, x_outer, x_row, x_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(after, COLUMNS)
    outer, part = program // across // runs, program // across % runs
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)
    begin = part * run
    await_inputs(EARLY)
    x, at, inside = x + outer * x_outer, column[None, :] * x_column, column[None, :] < after
    # A mask on an odd length would narrow every load, so the last tile goes by itself.
    end = tl.minimum(begin + run, length)
    whole = tl.maximum(begin, end // ROWS * ROWS)
    folded = fold(x, at, inside, begin, whole, 0, x_row, "SUM", ROWS, COLUMNS)
    folded += fold(x, at, inside, whole, end, 0, x_row, "SUM", ROWS, COLUMNS)
    to = out + outer * out_outer + part * out_run + column * out_column
    tl.store(to, tl.sum(folded, 0), column < after)


@triton.jit(do_not_specialize=["slots", "sequences", "halvings", "tokens"])
def _list_tiles(
    tiles, counts, offsets, slots, sequences, halvings, tokens,
    QUERIES: tl.constexpr, SLOTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Sequence s has the slots from s + offsets[s] // QUERIES on, which leaves a few empty.

    So each slot finds its own by bisection. Whatever the offsets hold, a tile is within `tokens`.
    """
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    await_inputs(EARLY)
    low, high = tl.zeros_like(slot), tl.zeros_like(slot) + sequences
    for _ in range(halvings):
        middle = (low + high) // 2
        reached = middle + _offset(offsets, middle, tokens) // QUERIES <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    begin, end = _offset(offsets, low, tokens), _offset(offsets, low + 1, tokens)
    first = begin + (slot - low - begin // QUERIES) * QUERIES
    live = (first >= begin) & (first < end)
    tl.store(tiles + slot, tl.where(live, begin, 0), slot < slots)
    tl.store(tiles + slots + slot, tl.where(live, end, 0), slot < slots)
    tl.store(tiles + 2 * slots + slot, tl.where(live, first, 0), slot < slots)
    tl.store(counts + 2, slots)


@triton.jit
def _offset(offsets, index, tokens):
    return tl.minimum(tl.maximum(tl.load(offsets + index), 0), tokens).to(tl.int32)
