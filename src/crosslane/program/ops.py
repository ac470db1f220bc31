"""The fused ops that a Program is made of. `backends/reference/` gives each its meaning."""

from dataclasses import dataclass
from enum import Enum, auto

from crosslane.program.items import Grid, Window
from crosslane.program.stored import Floats, Stored, Weight

# Attention heads are a whole number of matrix tiles wide. A model pads narrower ones with zeros.
HEAD_MULTIPLE = 32


class Rows(Enum):
    """What one row of a value stands for. Ops on SEQUENCES rows are heads, and run in fp32."""

    TOKENS = auto()
    SEQUENCES = auto()
    PICKS = auto()  # the tokens that a Step picks
    PIXELS = auto()  # of each item in turn, in reading order. The columns are the channels.


class Activation(Enum):
    NONE = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    SILU = auto()
    TANH = auto()
    SIGMOID = auto()
    RELU6 = auto()
    HARD_SWISH = auto()
    MISH = auto()
    MISH_SLOPE = auto()  # its derivative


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
    grid: Grid = (1, 1)  # of each item's pixels

    @property
    def pixels(self) -> int:
        return self.grid[0] * self.grid[1]

    def alike(self, width: int | None = None) -> "Value":
        """Another value with the same rows."""
        return Value(self.rows, width or self.width, self.grid)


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
class Lookup:
    """out = words[id]"""

    out: Value
    words: Stored  # [vocabulary, width], in one slab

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
    """out = layer_norm(x + residual) * weight + bias. If not `centred`, it is an RMS norm."""

    out: Value
    x: Value
    residual: Value | None
    weight: Floats  # [width]
    bias: Floats  # [width]
    epsilon: float
    centred: bool = True

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,) if self.residual is None else (self.x, self.residual)


@dataclass(frozen=True, eq=False)
class Linear:
    """out = activation(x @ weight.T + bias) * gate + residual"""

    out: Value
    x: Value
    weight: Weight  # [out.width, x.width]. Each slab but the last has whole HEAD_MULTIPLEs of rows.
    bias: Floats  # [out.width]
    activation: Activation
    gate: Value | None = None
    residual: Value | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in (self.x, self.gate, self.residual) if value is not None)


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns each head of the queries and the keys by its token's position. Values pass through.

    A row is laid out as for Attention. With `norms`, a head first goes through an RMS norm. Then
    its columns i and i + head_width / 2 turn by position * frequencies[i], and grow by `magnitude`.
    """

    out: Value
    qkv: Value
    heads: int
    kv_heads: int
    frequencies: Floats  # [head_width / 2]
    magnitude: float
    norms: Floats | None  # [2, head_width]: the weights for queries, and for keys
    epsilon: float

    @property
    def head_width(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.qkv,)


@dataclass(frozen=True, eq=False)
class Attention:
    """out = softmax(q @ k.T * scale + bias) @ v, for each head, within each sequence.

    A row of `qkv` is `heads` queries, then `kv_heads` keys, then as many values. Neighbouring
    queries share a key. Query i sees key j of its sequence if -behind <= j - i <= ahead, and they
    get the bias `distance_bias[head, max_length - 1 + j - i]`. In a paged Program, the keys and
    values go into the cache, and those of earlier steps are seen too.
    """

    out: Value
    qkv: Value
    heads: int
    scale: float
    distance_bias: Floats | None  # [heads, 2 * max_length - 1]
    kv_heads: int
    behind: int | None = None  # None is no limit
    ahead: int | None = None  # 0 is causal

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


@dataclass(frozen=True, eq=False)
class Pick:
    """out = x[Step.picks]"""

    out: Value
    x: Value

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Feed:
    """out = (each item's numbers, from `offset` on) * scale + shift

    They come pixel by pixel or, if `planar`, channel by channel.
    """

    out: Value
    offset: int
    planar: bool
    scale: Floats  # [width]
    shift: Floats  # [width]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Conv:
    """out = activation(the sum over the window's taps of x @ weight.T + bias + residual)

    Padding is zeros. The channels are in `groups` equal runs, each of which sees only its own.
    """

    out: Value
    x: Value
    weight: Floats  # [out.width, *window.size, x.width / groups]
    bias: Floats  # [out.width]
    window: Window
    groups: int
    activation: Activation
    residual: Value | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,) if self.residual is None else (self.x, self.residual)


@dataclass(frozen=True, eq=False)
class WindowPool:
    """out = the MAX or the MEAN of the window's taps that are inside the grid.

    With `counts_padding`, a mean divides by all the taps.
    """

    out: Value
    x: Value
    window: Window
    mode: Pooling
    counts_padding: bool = False

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Scale:
    """out = activation(x * scale + shift + residual) * gate

    A gate with one pixel for each item serves all of that item's pixels.
    """

    out: Value
    x: Value
    scale: Floats  # [width]
    shift: Floats  # [width]
    activation: Activation
    residual: Value | None = None
    gate: Value | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in (self.x, self.residual, self.gate) if value is not None)


@dataclass(frozen=True, eq=False)
class Softmax:
    """Over each row. With `log`, its logarithm."""

    out: Value
    x: Value
    log: bool

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Join:
    """out = the columns of `parts`, side by side"""

    out: Value
    parts: tuple[Value, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.parts


@dataclass(frozen=True, eq=False)
class Flatten:
    """out = each item's pixels, side by side in one row: of SEQUENCES, or of one pixel"""

    out: Value
    x: Value

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Patches:
    """An item's tokens are `table`, with its pixels added to the last of them."""

    out: Value
    x: Value
    table: Floats  # [max_length, width]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


ItemOp = Feed | Conv | WindowPool | Scale | Softmax | Join | Flatten | Patches  # only for items
Op = Embed | Lookup | Input | Norm | Linear | Rope | Attention | Pool | Pick | ItemOp
