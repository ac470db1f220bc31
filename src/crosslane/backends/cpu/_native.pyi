from enum import Enum

import numpy as np
from numpy.typing import NDArray

from crosslane.preemption._gate import Gate
from crosslane.program import Floats, Ints, Items

BAND: int
LINE: int
MOST_OUTPUTS: int
NO_LIMIT: int
WIDTH_MULTIPLE: int

class Format(Enum):
    F32 = 0
    Q8_0 = 1
    Q4_0 = 2
    Q5_0 = 3
    Q4_K = 4
    Q5_K = 5
    Q6_K = 6

class Type(Enum):
    I8 = 1
    BF16 = 2
    F32 = 4

class Rows(Enum):
    TOKENS = 0
    SEQUENCES = 1
    PICKS = 2

class Activation(Enum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    SILU = 4
    TANH = 5
    SIGMOID = 6
    RELU6 = 7
    HARD_SWISH = 8
    MISH = 9
    MISH_SLOPE = 10

class Pooling(Enum):
    FIRST = 0
    LAST = 1
    MAX = 2
    MEAN = 3
    MEAN_SQRT = 4
    WEIGHTED_MEAN = 5

class Kernels:
    name: str
    native_bf16: bool

def usable_kernels() -> list[Kernels]: ...
def amx_withheld() -> bool: ...

class Slot:
    def __init__(
        self, type: Type, tiled: bool, width: int, lines: int, offset: int, outside: bool, /
    ) -> None: ...

class Height:
    def __init__(self, of: Rows, each: int, /) -> None: ...

class Axis:
    def __init__(
        self, from_: int, to: int, size: int, stride: int, padding: int, dilation: int, /
    ) -> None: ...

class Window:
    def __init__(self, down: Axis, across: Axis, /) -> None: ...

class Part:
    def __init__(self, x: Slot, width: int, rows: int, /) -> None: ...

class Carried:
    def __init__(self, slot: Slot, rows: Height, /) -> None: ...

class ItemPlan:
    def __init__(
        self,
        item_bytes: int,
        widest: int,
        group_tokens: int,
        steps_alone: int,
        carried: list[Carried],
        /,
    ) -> None: ...

class PackedWeight: ...

class ThreadPool:
    def __init__(self, size: int, cpus: list[int], /) -> None: ...

class OfflinePool:
    def __init__(self, size: int, cpus: list[int], /) -> None: ...

class Forward:
    def __init__(self, kernels: Kernels, max_length: int, step_tokens: int, /) -> None: ...
    def reserve_weight(
        self, format: Format, type: Type, columns: int, depth: int, /
    ) -> PackedWeight: ...
    def pack_floats(self, weight: PackedWeight, first: int, rows: Floats, /) -> None: ...
    def pack_blocks(self, weight: PackedWeight, first: int, rows: NDArray[np.uint8], /) -> None: ...
    def reserve_cache(self, pages: int, page_bytes: int, f16: bool, /) -> None: ...
    def add_lookup(self, out: list[Slot], words: PackedWeight, /) -> None: ...
    def add_embed(
        self, out: list[Slot], words: Floats, types: Floats, positions: Floats, /
    ) -> None: ...
    def add_input(self, rows: Height, out: list[Slot], width: int, /) -> None: ...
    def add_norm(
        self,
        rows: Height,
        out: list[Slot],
        x: Slot,
        residual: Slot | None,
        width: int,
        weight: Floats,
        bias: Floats,
        epsilon: float,
        centred: bool,
        /,
    ) -> None: ...
    def add_convert(self, rows: Height, out: list[Slot], x: Slot, /) -> None: ...
    def add_linear(
        self,
        rows: Height,
        out: Slot,
        x: Slot,
        weight: PackedWeight,
        first_column: int,
        bias: Floats,
        activation: Activation,
        gate: Slot | None,
        residual: Slot | None,
        /,
    ) -> None: ...
    def add_rope(
        self,
        out: list[Slot],
        qkv: Slot,
        heads: int,
        kv_heads: int,
        frequencies: Floats,
        norms: Floats | None,
        magnitude: float,
        epsilon: float,
        /,
    ) -> None: ...
    def add_paged_attention(
        self, out: Slot, qkv: Slot, heads: int, kv_heads: int, behind: int, scale: float, /
    ) -> None: ...
    def add_pick(self, out: list[Slot], x: Slot, /) -> None: ...
    def add_attention(
        self,
        out: Slot,
        qkv: Slot,
        heads: int,
        kv_heads: int,
        behind: int,
        ahead: int,
        scale: float,
        bias: Floats | None,
        bias_centre: int,
        /,
    ) -> None: ...
    def add_pool(self, out: list[Slot], x: Slot, width: int, modes: list[Pooling], /) -> None: ...
    def add_feed(
        self,
        rows: Height,
        out: list[Slot],
        item_bytes: int,
        offset: int,
        is_bytes: bool,
        planar: bool,
        pixels: int,
        channels: int,
        run: int,
        scale: Floats,
        shift: Floats,
        /,
    ) -> None: ...
    def add_conv(
        self,
        rows: Height,
        out: Slot,
        x: Slot,
        residual: Slot | None,
        weight: PackedWeight,
        bias: Floats,
        activation: Activation,
        window: Window,
        span: int,
        bundle_columns: int,
        starts: list[int],
        run: int,
        channels: int,
        x_zeros: Floats | None,
        out_zeros: Floats | None,
        /,
    ) -> None: ...
    def add_depthwise(
        self,
        rows: Height,
        out: list[Slot],
        x: Slot,
        residual: Slot | None,
        weight: Floats,
        bias: Floats,
        activation: Activation,
        window: Window,
        /,
    ) -> None: ...
    def add_window_pool(
        self,
        rows: Height,
        out: list[Slot],
        x: Slot,
        window: Window,
        mode: Pooling,
        counts_padding: bool,
        /,
    ) -> None: ...
    def add_scale(
        self,
        rows: Height,
        out: list[Slot],
        x: Slot,
        residual: Slot | None,
        gate: Slot | None,
        rows_per_gate: int,
        scale: Floats,
        shift: Floats,
        activation: Activation,
        /,
    ) -> None: ...
    def add_softmax(
        self, rows: Height, out: list[Slot], x: Slot, width: int, log: bool, /
    ) -> None: ...
    def add_join(self, rows: Height, out: list[Slot], parts: list[Part], /) -> None: ...
    def add_patches(self, out: list[Slot], x: Slot, pixels: int, table: Floats, /) -> None: ...
    def take_items(self, plan: ItemPlan, /) -> None: ...
    def finish(self, result: Slot, rows: Height, width: int, arena_row_bytes: int, /) -> None: ...

class Lane:
    def __init__(self, forward: Forward, pool: ThreadPool, gate: Gate, /) -> None: ...
    def stand_by(self, seconds: float, /) -> None: ...
    def run(
        self,
        tokens: Ints,
        offsets: Ints,
        pool_from: int,
        input: Floats | None,
        result: Floats,
        pages: Ints | None = None,
        picks: Ints | None = None,
        items: Items | None = None,
        /,
    ) -> tuple[float, float, float]: ...

class OfflineLane:
    def __init__(self, forward: Forward, pool: OfflinePool, gate: Gate, /) -> None: ...
    def run(
        self,
        tokens: Ints,
        offsets: Ints,
        pool_from: int,
        input: Floats | None,
        result: Floats,
        pages: Ints | None = None,
        picks: Ints | None = None,
        items: Items | None = None,
        /,
    ) -> tuple[float, float, float]: ...
