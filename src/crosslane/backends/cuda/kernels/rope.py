"""Rope, in fp32. A program takes up to 16 heads of one token, as their two halves.

Angles are computed, not looked up: a table for a long context is larger than a layer's weights.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind

_HEADS = 16


@dataclass(frozen=True)
class Turn:
    """A Rope op, with its weights on the device."""

    heads: int
    kv_heads: int
    magnitude: float
    epsilon: float
    frequencies: Tensor
    norms: Tensor | None = None


def rope(out: Tensor, qkv: Tensor, positions: Tensor, turn: Turn) -> Launch:
    half, grid = len(turn.frequencies), triton.cdiv(turn.heads + 2 * turn.kv_heads, _HEADS)
    return bind(
        _rope, (len(out), grid), out, qkv, positions, turn.frequencies, turn.norms,
        float(turn.magnitude), float(turn.epsilon), HEADS=turn.heads, KV_HEADS=turn.kv_heads,
        HALF=half, BLOCK=triton.next_power_of_2(half), TOGETHER=_HEADS,
    )  # fmt: skip


@triton.jit
def _rope(
    out, qkv, positions, frequencies, norms, magnitude, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    index = (row * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + column
    frequency = tl.load(frequencies + column, column < HALF, 0.0)
    await_inputs(EARLY)
    first = tl.load(qkv + index, inside, 0.0).to(tl.float32)
    second = tl.load(qkv + index + HALF, inside, 0.0).to(tl.float32)
    a, b = first, second
    if norms is not None:
        gains = norms + tl.where(head < HEADS, 0, 2 * HALF) + column
        unit = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + epsilon)
        a *= unit * tl.load(gains, inside, 0.0)
        b *= unit * tl.load(gains + HALF, inside, 0.0)
    angle = tl.load(positions + row).to(tl.float32) * frequency
    cos, sin = tl.cos(angle) * magnitude, tl.sin(angle) * magnitude
    turns = head < HEADS + KV_HEADS
    tl.store(out + index, tl.where(turns, a * cos - b * sin, first), inside)
    tl.store(out + index + HALF, tl.where(turns, b * cos + a * sin, second), inside)
