"""The Builder that a model definition writes its Program with."""

import numpy as np

from crosslane.program.ops import (
    HEAD_MULTIPLE,
    Activation,
    Attention,
    Embed,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Pooling,
    Rope,
    Rows,
    Value,
)
from crosslane.program.program import Program
from crosslane.program.stored import Floats, Stored, Weight


class Builder:
    """Appends ops and checks their shapes, so that no kernel has to."""

    def __init__(self, max_length: int, paged: bool = False) -> None:
        self._max_length, self._paged = max_length, paged
        self._ops: list[Op] = []

    def embed(self, words: Floats, positions: Floats, types: Floats | None = None) -> Value:
        width = words.shape[1]
        if types is None:
            types = np.zeros((1, width), np.float32)
        tables = (checked(table, len(table), width) for table in (words, types, positions))
        return self._add(Embed(Value(Rows.TOKENS, width), *tables))

    def lookup(self, words: Stored) -> Value:
        if len(words.slabs) != 1:
            raise ValueError("a table of words has one format")
        return self._add(Lookup(Value(Rows.TOKENS, words.shape[1]), words))

    def norm(
        self, x: Value, weight: Floats, bias: Floats, epsilon: float, residual: Value | None = None
    ) -> Value:
        require_like(x, residual)
        weight, bias = checked(weight, x.width), checked(bias, x.width)
        return self._add(Norm(x.alike(), x, residual, weight, bias, epsilon))

    def rms_norm(self, x: Value, weight: Floats, epsilon: float) -> Value:
        weight, bias = checked(weight, x.width), np.zeros(x.width, np.float32)
        return self._add(Norm(x.alike(), x, None, weight, bias, epsilon, False))

    def linear(
        self,
        x: Value,
        weight: Weight,
        bias: Floats | None = None,
        activation: Activation = Activation.NONE,
        *,
        gate: Value | None = None,
        residual: Value | None = None,
    ) -> Value:
        width = len(weight)
        bias = np.zeros(width, np.float32) if bias is None else checked(bias, width)
        if not isinstance(weight, Stored):
            weight = checked(weight, width, x.width)
        elif any(slab.width != x.width for slab in weight.slabs):
            raise ValueError(f"expected a weight of shape {width, x.width}, not {weight.shape}")
        elif any(slab.rows % HEAD_MULTIPLE for slab in weight.slabs[:-1]):
            raise ValueError(f"only the last slab may end between multiples of {HEAD_MULTIPLE}")
        out = x.alike(width)
        require_like(out, gate, residual)
        return self._add(Linear(out, x, weight, bias, activation, gate, residual))

    def rope(
        self,
        qkv: Value,
        heads: int,
        kv_heads: int,
        frequencies: Floats,
        magnitude: float = 1.0,
        norms: Floats | None = None,
        epsilon: float = 0.0,
    ) -> Value:
        width = _head_width(qkv, heads, kv_heads)
        frequencies = checked(frequencies, width // 2)
        norms = None if norms is None else checked(norms, 2, width)
        out = Value(Rows.TOKENS, qkv.width)
        return self._add(Rope(out, qkv, heads, kv_heads, frequencies, magnitude, norms, epsilon))

    def attention(
        self,
        qkv: Value,
        heads: int,
        scale: float,
        distance_bias: Floats | None = None,
        *,
        kv_heads: int | None = None,
        behind: int | None = None,
        ahead: int | None = None,
    ) -> Value:
        kv_heads = kv_heads or heads
        out = Value(Rows.TOKENS, heads * _head_width(qkv, heads, kv_heads))
        if self._paged and (ahead != 0 or distance_bias is not None):
            raise ValueError("attention over a cache is causal, and has no bias")
        if min(behind or 0, ahead or 0) < 0:
            raise ValueError("a token must see itself")
        if distance_bias is not None:
            distance_bias = checked(distance_bias, heads, 2 * self._max_length - 1)
        # A reach as long as any sequence is no limit.
        behind = None if behind is None or behind >= self._max_length else behind
        ahead = None if ahead is None or ahead >= self._max_length else ahead
        return self._add(Attention(out, qkv, heads, scale, distance_bias, kv_heads, behind, ahead))

    def pool(self, x: Value, *modes: Pooling) -> Value:
        if x.rows is not Rows.TOKENS or not modes:
            raise ValueError("pooling takes token rows and at least one mode")
        return self._add(Pool(Value(Rows.SEQUENCES, x.width * len(modes)), x, modes))

    def pick(self, x: Value) -> Value:
        if x.rows is not Rows.TOKENS or not self._paged:
            raise ValueError("picking takes token rows, in a paged program")
        return self._add(Pick(Value(Rows.PICKS, x.width), x))

    def build(self) -> Program:
        return Program(tuple(self._ops), self._max_length, self._paged)

    def _add(self, op: Op) -> Value:
        if isinstance(op, Embed | Lookup) == bool(self._ops):
            raise ValueError("a program has one Embed or Lookup, as its first op")
        self._ops.append(op)
        return op.out


def require_like(value: Value, *others: Value | None) -> None:
    for other in others:
        if other is not None and vars(other) != vars(value):
            raise ValueError(f"cannot combine {other} with {value}")


def _head_width(qkv: Value, heads: int, kv_heads: int) -> int:
    count = heads + 2 * kv_heads
    if qkv.rows is not Rows.TOKENS or qkv.width % (count * HEAD_MULTIPLE) or heads % kv_heads:
        raise ValueError(
            f"{qkv} is not {heads} + 2 x {kv_heads} heads of a multiple of {HEAD_MULTIPLE}"
        )
    return qkv.width // count


def checked(array: Floats, *shape: int) -> Floats:
    if array.shape != shape:
        raise ValueError(f"expected a weight of shape {shape}, not {array.shape}")
    return np.ascontiguousarray(array, np.float32)
