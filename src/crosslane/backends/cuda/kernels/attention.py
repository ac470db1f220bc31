"""Attention over packed sequences, with an online softmax, so scores never reach memory.

A program takes one head of one tile of queries from the staged list, and walks that sequence's
keys. The grid is fixed and strides over the list. Heads vary fastest, so that programs that run
together read neighbouring bytes of the same rows. Texts are short, so keys go only 32 at a time:
that wastes little at a sequence's end, and keeps three loads in flight. With a window, the walk
covers only the keys that some query of the tile can see. The last tiles go first, as in norm.py.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind

_LOG2_E = tl.constexpr(math.log2(math.e))


def attention(
    out: Tensor,
    qkv: Tensor,
    heads: int,
    scale: float,
    distance_bias: Tensor | None,
    reach: tuple[int | None, int | None],
    tiles: Tensor,
    counts: Tensor,
    tile_rows: int,
    factor: float | None = None,
) -> Launch:
    """`reach` is how far a query sees behind it, and ahead. `factor` multiplies the result."""
    rows, width = out.shape
    head_width = width // heads
    grid = (heads, triton.cdiv(3 * rows, 2 * tile_rows))  # ragged ends add about half again
    bias_width = 0 if distance_bias is None else distance_bias.shape[1]
    # A decoder's heads are wide, and in fp32 more keys would not fit in 99 KB of shared memory.
    keys = 16 if reach[1] == 0 and qkv.element_size() == 4 else 32
    return bind(
        _attention, grid, out, qkv, distance_bias, tiles, counts, tiles.stride(0), bias_width,
        scale, factor, WIDTH=width, HEAD=head_width, BLOCK=triton.next_power_of_2(head_width),
        KV_WIDTH=(qkv.shape[1] - width) // 2, BEHIND=reach[0], AHEAD=reach[1],
        QUERIES=tile_rows, KEYS=keys, num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit
def _attention(
    out, qkv, distance_bias, tiles, counts, tiles_stride, bias_width, scale, factor,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr,
    KV_WIDTH: tl.constexpr, BEHIND: tl.constexpr, AHEAD: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    inside = tl.arange(0, BLOCK)[None, :] < HEAD
    column = head * HEAD + tl.arange(0, BLOCK)[None, :]
    kv_column = column
    if KV_WIDTH < WIDTH:
        kv_column = head // (WIDTH // KV_WIDTH) * HEAD + tl.arange(0, BLOCK)[None, :]
    await_inputs(EARLY)
    count = tl.load(counts + 2)
    for done in range(tl.program_id(1), count, tl.num_programs(1)):
        tile = count - 1 - done
        begin, end = tl.load(tiles + tile), tl.load(tiles + tiles_stride + tile)
        first = tl.load(tiles + 2 * tiles_stride + tile)
        query = first + tl.arange(0, QUERIES)[:, None]
        q = tl.load(qkv + query * (WIDTH + 2 * KV_WIDTH) + column, (query < end) & inside, 0.0)
        if BEHIND is not None:
            begin = tl.maximum(begin, first - BEHIND)
        stop = end if AHEAD is None else tl.minimum(end, first + QUERIES + AHEAD)

        peak = tl.full((QUERIES,), -3e38, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
        for start in range(begin, stop, KEYS):
            key = start + tl.arange(0, KEYS)
            rows = qkv + key[:, None] * (WIDTH + 2 * KV_WIDTH) + kv_column
            k = tl.load(rows + WIDTH, (key[:, None] < end) & inside, 0.0)
            v = tl.load(rows + (WIDTH + KV_WIDTH), (key[:, None] < end) & inside, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
            scores += tl.where(key < end, 0.0, float("-inf"))[None, :]
            if distance_bias is not None:
                at = distance_bias + head * bias_width + bias_width // 2 + key[None, :] - query
                scores += tl.load(at, (query < end) & (key[None, :] < end), 0.0) * _LOG2_E
            if BEHIND is not None:
                scores = tl.where(query - key[None, :] <= BEHIND, scores, float("-inf"))
            if AHEAD is not None:
                scores = tl.where(key[None, :] - query <= AHEAD, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
            peak = new_peak
        mixed *= ((1 if factor is None else factor) / total)[:, None]
        tl.store(out + query * WIDTH + column, mixed, (query < end) & inside)
