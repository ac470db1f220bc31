"""Attention over a layer's cache, which is [pages, keys or values, kv heads, PAGE_TOKENS, head].

remember   writes each live token's keys and values to its slot, and zeros `out` for the others
attend     takes one tile of tokens from the staged list, with all the heads that share a key, so
           that a page is read once for them. It walks the keys with an online softmax.
merge      A small step has too few tiles to fill the GPU, so several programs each take a share
           of a tile's keys. This joins their results, each weighed by its softmax's sum.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind
from crosslane.backends.cuda.paging import StepBucket, StepFields
from crosslane.program import PAGE_TOKENS

_LOG2_E = math.log2(math.e)
_PAGE = tl.constexpr(PAGE_TOKENS)
_SHARES = 128  # the most tokens times splits
_MAX_SPLITS = 16


@dataclass(frozen=True)
class Cached:
    """An Attention op, with its cache."""

    heads: int
    kv_heads: int
    scale: float
    behind: int | None
    cache: Tensor


def scratch_floats(heads: int, head_width: int) -> int:
    return _SHARES * heads * (head_width + 1)


def paged_attention(
    out: Tensor,
    qkv: Tensor,
    layer: Cached,
    scratch: Tensor,
    bucket: StepBucket,
    fields: StepFields[Tensor],
) -> list[Launch]:
    (rows, width), heads, kv_heads = out.shape, layer.heads, layer.kv_heads
    head, counts, tiles = width // heads, fields.counts, fields.tiles
    shape = {"HEADS": heads, "HEAD": head, "BLOCK": triton.next_power_of_2(head)}
    splits = max(1, min(_MAX_SPLITS, _SHARES // triton.next_power_of_2(rows)))
    shares, sums = (scratch, scratch[_SHARES * width :]) if splits > 1 else (out, None)
    queries = max(16, triton.next_power_of_2(bucket.tile_rows * heads // kv_heads))
    # Without Tensor Cores, or with very wide heads, larger tiles would spill from the registers.
    keys, warps = (16, 8) if layer.cache.dtype == torch.float32 or head > 128 else (64, 4)
    remember = bind(
        _remember, (rows,), out, qkv, layer.cache, fields.slots, counts, KV_HEADS=kv_heads,
        PAIRS=triton.next_power_of_2(2 * kv_heads), **shape,
    )  # fmt: skip
    attend = bind(
        _attend, (kv_heads, min(bucket.tiles, 128), splits), shares, sums, qkv, layer.cache,
        fields.pages, tiles, counts, layer.scale * _LOG2_E, KV_HEADS=kv_heads, BEHIND=layer.behind,
        QUERIES=queries, KEYS=keys, SPLITS=splits, num_warps=warps, num_stages=2, **shape,
    )  # fmt: skip
    if splits == 1:
        return [remember, attend]
    merge = bind(_merge, (rows, heads), out, shares, sums, counts, SPLITS=splits, **shape)
    return [remember, attend, merge]


@triton.jit
def _remember(
    out, qkv, cache, slots, counts, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    head, column = tl.arange(0, PAIRS)[:, None], tl.arange(0, BLOCK)[None, :]
    await_inputs(EARLY)
    if row < tl.load(counts):
        inside = (head < 2 * KV_HEADS) & (column < HEAD)
        new = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + head) * HEAD + column, inside)
        slot = tl.load(slots + row).to(tl.int64)
        at = (slot // _PAGE * (2 * KV_HEADS) + head) * _PAGE + slot % _PAGE
        tl.store(cache + at * HEAD + column, new, inside)
    else:
        for first in range(0, HEADS, PAIRS):
            index = (row * HEADS + first + head) * HEAD + column
            zeros = tl.zeros((PAIRS, BLOCK), tl.float32)
            tl.store(out + index, zeros, (first + head < HEADS) & (column < HEAD))


@triton.jit
def _attend(
    out, sums, qkv, cache, pages, tiles, counts, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr,
    BEHIND: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    kv_head, split = tl.program_id(0), tl.program_id(2)
    token = tl.arange(0, QUERIES) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, QUERIES) % (HEADS // KV_HEADS)
    column = tl.arange(0, BLOCK)[None, :]
    await_inputs(EARLY)
    for tile in range(tl.program_id(1), tl.load(counts + 2), tl.num_programs(1)):
        row, count = tl.load(tiles + 4 * tile) + token, tl.load(tiles + 4 * tile + 1)
        position, table = tl.load(tiles + 4 * tile + 2), pages + tl.load(tiles + 4 * tile + 3)
        live = (token < count)[:, None] & (column < HEAD)
        query = (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD + column
        q = tl.load(qkv + query, live, 0.0).to(cache.dtype.element_ty)

        oldest = 0 if BEHIND is None else tl.maximum(position - BEHIND, 0) // KEYS * KEYS
        share = tl.cdiv(position + count - oldest, SPLITS * KEYS) * KEYS
        begin = oldest + split * share
        end = tl.minimum(begin + share, position + count)
        peak = tl.full((QUERIES,), -3e38, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
        for start in range(begin, end, KEYS):
            key = start + tl.arange(0, KEYS)
            page = tl.load(table + key // _PAGE, key < end, 0).to(tl.int64)
            at = (page * (2 * KV_HEADS) + kv_head) * _PAGE + key % _PAGE
            keys = cache + at[:, None] * HEAD + column
            written = (key < end)[:, None] & (column < HEAD)  # the rest may be another's NaNs
            k = tl.load(keys, written, 0.0)
            v = tl.load(keys + KV_HEADS * _PAGE * HEAD, written, 0.0)
            age = (position + token)[:, None] - key[None, :]
            seen = age >= 0
            if BEHIND is not None:
                seen &= age <= BEHIND
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(seen, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
            peak = new_peak

        total = tl.where(total == 0, 1.0, total)  # no key of this share was seen
        index = (row * HEADS + head) * SPLITS + split
        tl.store(out + index[:, None] * HEAD + column, mixed * (1 / total)[:, None], live)
        if sums is not None:
            tl.store(sums + index, peak + tl.log2(total), token < count)


@triton.jit
def _merge(
    out, shares, sums, counts, HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) * HEADS + tl.program_id(1)
    index, column = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    await_inputs(EARLY)
    if tl.program_id(0) < tl.load(counts):
        logs = tl.load(sums + index)
        weights = tl.exp2(logs - tl.max(logs, 0))
        parts = tl.load(shares + index[:, None] * HEAD + column[None, :], column[None, :] < HEAD, 0)
        mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(out + head * HEAD + column, mixed, column < HEAD)
