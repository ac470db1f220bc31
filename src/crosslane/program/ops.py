"""The fused ops that a Program is made of. `backends/reference.py` gives each its meaning."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Attention heads are a whole number of matrix tiles wide. A model pads narrower ones with zeros.
HEAD_MULTIPLE = 32


class Rows(Enum):
    """What one row of a value stands for. Ops on SEQUENCES rows are heads, and run in fp32."""

    TOKENS = auto()
    SEQUENCES = auto()


class Activation(Enum):
    NONE = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    SILU = auto()
    TANH = auto()


class Pooling(Enum):
    FIRST = auto()
    LAST = auto()
    MAX = auto()
    MEAN = auto()
    MEAN_SQRT = auto()  # the sum over the square root of the count
    WEIGHTED_MEAN = auto()  # token i of a sequence weighs i + 1


@dataclass(frozen=True, eq=False)
class Value:
    """A matrix that one op writes and later ops read. Each back end chooses its storage."""

    rows: Rows
    width: int


@dataclass(frozen=True, eq=False)
class Embed:
    """out = words[id] + types[type] + positions[position]"""

    out: Value
    words: Floats  # [vocabulary, width]
    types: Floats  # [token types, width]
    positions: Floats  # [positions, width]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Input:
    """out = the rows that come with the batch, where another lane left off"""

    out: Value

    @property
    def inputs(self) -> tuple[Value, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Norm:
    """out = layer_norm(x + residual) * weight + bias"""

    out: Value
    x: Value
    residual: Value | None
    weight: Floats  # [width]
    bias: Floats  # [width]
    epsilon: float

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,) if self.residual is None else (self.x, self.residual)


@dataclass(frozen=True, eq=False)
class Linear:
    """out = activation(x @ weight.T + bias)"""

    out: Value
    x: Value
    weight: Floats  # [out.width, x.width]
    bias: Floats  # [out.width]
    activation: Activation

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Attention:
    """out = softmax(q @ k.T * scale + bias) @ v, for each head, within each sequence.

    A row of `qkv` is [3, heads, head_width]. Query i and key j of a sequence get the bias
    `distance_bias[head, max_length - 1 + j - i]`.
    """

    out: Value
    qkv: Value
    heads: int
    scale: float
    distance_bias: Floats | None  # [heads, 2 * max_length - 1]

    @property
    def head_width(self) -> int:
        return self.out.width // self.heads

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.qkv,)


@dataclass(frozen=True, eq=False)
class Pool:
    """One row per sequence: the results of `modes`, side by side.

    The first `Batch.pool_from` tokens of each sequence are left out.
    """

    out: Value
    x: Value
    modes: tuple[Pooling, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


Op = Embed | Input | Norm | Linear | Attention | Pool
