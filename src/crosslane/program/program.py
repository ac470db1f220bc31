"""The Program, and the Builder that a model definition writes it with."""

from dataclasses import dataclass

import numpy as np

from crosslane.program.ops import (
    HEAD_MULTIPLE,
    Activation,
    Attention,
    Embed,
    Floats,
    Input,
    Linear,
    Norm,
    Op,
    Pool,
    Pooling,
    Rows,
    Value,
)


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in the order that they run: an Embed or an Input first, and the result last."""

    ops: tuple[Op, ...]
    max_length: int  # of one sequence, in tokens

    @property
    def output(self) -> Value:
        return self.ops[-1].out

    @property
    def input(self) -> Value | None:
        """What must come with a batch, if this is the later part of a cut."""
        return self.ops[0].out if isinstance(self.ops[0], Input) else None

    @property
    def table_sizes(self) -> tuple[int, int, int] | None:
        """How many ids, token types and positions there are, if this reads them."""
        embed = self.ops[0]
        if not isinstance(embed, Embed):
            return None
        return len(embed.words), len(embed.types), len(embed.positions)


class Builder:
    """Appends ops and checks their shapes, so that no kernel has to."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._ops: list[Op] = []

    def embed(self, words: Floats, positions: Floats, types: Floats | None = None) -> Value:
        width = words.shape[1]
        if types is None:
            types = np.zeros((1, width), np.float32)
        tables = (_weight(table, len(table), width) for table in (words, types, positions))
        return self._add(Embed(Value(Rows.TOKENS, width), *tables))

    def norm(
        self, x: Value, weight: Floats, bias: Floats, epsilon: float, residual: Value | None = None
    ) -> Value:
        if residual is not None and (residual.rows, residual.width) != (x.rows, x.width):
            raise ValueError(f"cannot add {residual} to {x}")
        weight, bias = _weight(weight, x.width), _weight(bias, x.width)
        return self._add(Norm(Value(x.rows, x.width), x, residual, weight, bias, epsilon))

    def linear(
        self,
        x: Value,
        weight: Floats,
        bias: Floats | None = None,
        activation: Activation = Activation.NONE,
    ) -> Value:
        width = len(weight)
        bias = np.zeros(width, np.float32) if bias is None else _weight(bias, width)
        weight = _weight(weight, width, x.width)
        return self._add(Linear(Value(x.rows, width), x, weight, bias, activation))

    def attention(
        self, qkv: Value, heads: int, scale: float, distance_bias: Floats | None = None
    ) -> Value:
        if qkv.rows is not Rows.TOKENS or qkv.width % (3 * heads * HEAD_MULTIPLE):
            raise ValueError(f"{qkv} is not 3 x {heads} heads of a multiple of {HEAD_MULTIPLE}")
        if distance_bias is not None:
            distance_bias = _weight(distance_bias, heads, 2 * self._max_length - 1)
        out = Value(Rows.TOKENS, qkv.width // 3)
        return self._add(Attention(out, qkv, heads, scale, distance_bias))

    def pool(self, x: Value, *modes: Pooling) -> Value:
        if x.rows is not Rows.TOKENS or not modes:
            raise ValueError("pooling takes token rows and at least one mode")
        return self._add(Pool(Value(Rows.SEQUENCES, x.width * len(modes)), x, modes))

    def build(self) -> Program:
        return Program(tuple(self._ops), self._max_length)

    def _add(self, op: Op) -> Value:
        if isinstance(op, Embed) == bool(self._ops):
            raise ValueError("a program has one Embed, as its first op")
        self._ops.append(op)
        return op.out


def _weight(array: Floats, *shape: int) -> Floats:
    if array.shape != shape:
        raise ValueError(f"expected a weight of shape {shape}, not {array.shape}")
    return np.ascontiguousarray(array, np.float32)
