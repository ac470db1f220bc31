"""From rows of logits to tokens, as `Draw` defines them. A row is cut into chunks of 128.

survey   reads each row once, spread over a program for every 16 chunks, and notes each chunk's
         peak and the sum of its weights. It copies out a row that has no draw.
choose   has a program for each row, which lands on a chunk by those notes and then reads it.
         Top-k and top-p raise a bar that a logit must pass, and read again only the chunks whose
         peaks do. A model's row has few of those.

Nothing is sorted, and no sum depends on the order in which programs run.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.backends.cuda.paging import StepFields

_CHUNK = tl.constexpr(128)
_SURVEYED, _REREAD = 16, 64  # chunks at a time


def notes_floats(rows: int, width: int) -> int:
    """For each row: its chunks' peaks, their weights, and a list of some of them."""
    return rows * 3 * _chunks(width)


def draw(
    out: Tensor, logits: Tensor, notes: Tensor, fields: StepFields[Tensor], live_rows: Tensor
) -> list[Launch]:
    """Each row's token, or else the row itself, goes to its place in `out`."""
    rows, width = logits.shape
    chunks = _chunks(width)
    shared = logits, notes, fields.draws, fields.places, live_rows
    shape = {"WIDTH": width, "CHUNKS": chunks}
    programs = triton.cdiv(width, _SURVEYED * _CHUNK.value)
    return [
        bind(_survey, (programs, rows), out, *shared, TILE=_SURVEYED, **shape),
        bind(_choose, (rows,), out, *shared, TILE=min(chunks, _REREAD), num_warps=8, **shape),
    ]


def _chunks(width: int) -> int:
    return max(int(triton.next_power_of_2(triton.cdiv(width, _CHUNK.value))), _SURVEYED)


@triton.jit
def _survey(
    out, logits, notes, draws, places, live_rows,
    WIDTH: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, chunk = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = chunk[:, None] * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    await_inputs(EARLY)
    if row < tl.load(live_rows):
        x = tl.load(logits + row * WIDTH + token, token < WIDTH, float("-inf"))
        coldness, top_k, _, _ = _options(draws + 4 * row)
        if top_k == 0:
            tl.store(out + tl.load(places + row) + token, x, token < WIDTH)
        else:
            peaks = tl.max(tl.where(x == x, x, float("inf")), 1)
            weights = tl.exp((x - tl.maximum(peaks, -3e38)[:, None]) * coldness)
            tl.store(notes + 3 * row * CHUNKS + chunk, peaks)
            tl.store(notes + (3 * row + 1) * CHUNKS + chunk, tl.sum(weights, 1))


@triton.jit
def _choose(
    out, logits, notes, draws, places, live_rows,
    WIDTH: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    logits += row * WIDTH
    notes += 3 * row * CHUNKS
    await_inputs(EARLY)
    coldness, top_k, top_p, key = _options(draws + 4 * row)
    if (row < tl.load(live_rows)) & (top_k != 0):
        peaks = tl.load(notes + chunk, chunk * _CHUNK < WIDTH, float("-inf"))
        top = tl.max(peaks, 0)
        if tl.abs(top) == float("inf"):
            token = -1
        elif top_k == 1:
            best = tl.min(tl.where(peaks == top, chunk, CHUNKS), 0)
            ids = best * _CHUNK + tl.arange(0, _CHUNK)
            x = tl.load(logits + ids, ids < WIDTH, float("-inf"))
            token = tl.min(tl.where(x == top, ids, WIDTH), 0)
        else:
            sums, listed = notes + CHUNKS, (notes + 2 * CHUNKS).to(tl.pointer_type(tl.int32))
            if top_k < WIDTH:
                bar = _bar_of_best(logits, listed, peaks, top, top_k, WIDTH, TILE)
                masses = _weigh(logits, sums, listed, peaks, top, coldness, bar, WIDTH, TILE)
            else:
                bar = tl.full((), float("-inf"), tl.float32)
                masses = tl.load(sums + chunk, peaks > bar, 0.0) * tl.exp((peaks - top) * coldness)
            share = top_p * tl.sum(masses, 0)
            token, tries, missed = 0, 0, tl.full((), 1, tl.int1)
            while missed:
                landed, point = _land(masses, _point(key, tries))
                ids = landed * _CHUNK + tl.arange(0, _CHUNK)
                x = tl.load(logits + ids, ids < WIDTH, float("-inf"))
                within, point = _land(tl.where(x > bar, tl.exp((x - top) * coldness), 0.0), point)
                token, tries, missed = landed * _CHUNK + within, tries + 1, top_p < 1
                if missed:
                    bar = tl.load(logits + token)
                    masses = _weigh(logits, sums, listed, peaks, top, coldness, bar, WIDTH, TILE)
                    missed = (tl.sum(masses, 0) >= share) & (bar < top)
        tl.store(out.to(tl.pointer_type(tl.int32)) + tl.load(places + row), token)


@triton.jit
def _options(draw):
    coldness = tl.load(draw).to(tl.float32, bitcast=True)
    top_p = tl.load(draw + 2).to(tl.float32, bitcast=True)
    return coldness, tl.load(draw + 1), top_p, tl.load(draw + 3)


@triton.jit
def _point(key, tries):
    """`Draw.point`."""
    bits = key.to(tl.uint32, bitcast=True) + tl.cast(tries, tl.uint32) * 0x9E3779B9
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return ((bits ^ bits >> 16).to(tl.float64) + 0.5) * 2.0**-32


@triton.jit
def _land(weights, point):
    """Where the running sum reaches this share of the total, and how far into that weight."""
    index, weights = tl.arange(0, weights.numel), weights.to(tl.float64)
    sums = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)  # a parallel sum may round past a 0
    target = point * tl.max(sums, 0)
    found = tl.min(tl.where(sums >= target, index, weights.numel), 0)
    beyond = tl.sum(tl.where(index == found, (sums - target) / weights, 0.0), 0)
    return found, tl.maximum(1 - beyond, 0.0)


@triton.jit
def _bar_of_best(logits, listed, peaks, top, count, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """What only the `count` highest logits pass, and any that tie with the last of them.

    It halves the range of floats. At least `count` pass its low end, and fewer its high end.
    """
    low = _ordered(tl.full((), float("-inf"), tl.float32).to(tl.int32, bitcast=True))
    high = _ordered(top.to(tl.int32, bitcast=True))
    while low + 1 < high:
        middle = (low & high) + ((low ^ high) >> 1)
        bar = _ordered(middle).to(tl.float32, bitcast=True)
        passed = count + 1
        if tl.sum((peaks > bar).to(tl.int32), 0) <= count:
            passed, chunks = 0, _list(listed, peaks > bar)
            for start in range(0, chunks, TILE):
                _, x = _read(logits, listed, start, chunks, WIDTH, TILE)
                passed += tl.sum((x > bar).to(tl.int32))
        low, high = tl.where(passed >= count, middle, low), tl.where(passed <= count, middle, high)
    return _ordered(low).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """From a float's bits to an integer that sorts as it does, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _weigh(
    logits, sums, listed, peaks, top, coldness, bar, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    """For each chunk, the weight of its logits that pass the bar."""
    chunks = _list(listed, peaks > bar)
    for start in range(0, chunks, TILE):
        chunk, x = _read(logits, listed, start, chunks, WIDTH, TILE)
        weights = tl.where(x > bar, tl.exp((x - top) * coldness), 0.0)
        tl.store(sums + chunk, tl.sum(weights, 1), chunk >= 0)
    tl.debug_barrier()
    return tl.load(sums + tl.arange(0, peaks.numel), peaks > bar, 0.0)


@triton.jit
def _list(listed, wanted):
    """Write down which chunks are wanted, for every thread to read. Returns how many."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, wanted.numel), wanted)
    tl.debug_barrier()
    return tl.sum(ones, 0)


@triton.jit
def _read(logits, listed, start, count, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """A tile of the listed chunks. Those past the end of the list are -1."""
    at = start + tl.arange(0, TILE)
    chunk = tl.load(listed + at, at < count, -1)
    token = chunk[:, None] * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    return chunk, tl.load(logits + token, (chunk >= 0)[:, None] & (token < WIDTH), float("-inf"))
