"""The Builder of a Program that takes items."""

import numpy as np

from crosslane.program.builder import Builder, checked, require_like
from crosslane.program.items import Form, Grid, Window
from crosslane.program.ops import (
    Activation,
    Conv,
    Feed,
    Flatten,
    Join,
    Op,
    Patches,
    Pooling,
    Rows,
    Scale,
    Softmax,
    Value,
    WindowPool,
)
from crosslane.program.program import Program
from crosslane.program.stored import Floats

# An item with no tokens of its own counts as one for so many numbers of its largest value. That is
# about a text encoder's widest row, so a batch of either takes about as much memory.
_NUMBERS_PER_TOKEN = 4096
MOST_ITEM_NUMBERS = 2**30  # kernels index within an item in 32 bits


class ItemBuilder(Builder):
    def __init__(self, dtype: type[np.uint8] | type[np.float32]) -> None:
        super().__init__(max_length=0)
        self._form = Form(dtype, 0)

    def feed(
        self,
        grid: Grid,
        channels: int,
        *,
        planar: bool = False,
        scale: Floats | None = None,
        shift: Floats | None = None,
    ) -> Value:
        """An item is the numbers of each feed in turn."""
        if min(*grid, channels) < 1:
            raise ValueError(f"cannot feed {channels} channels of {grid}")
        out, offset = Value(Rows.PIXELS, channels, grid), self._form.size
        self._form = Form(self._form.dtype, offset + out.pixels * channels)
        return self._add(Feed(out, offset, planar, *_affine(channels, scale, shift)))

    def conv(
        self,
        x: Value,
        weight: Floats,
        bias: Floats | None,
        window: Window,
        activation: Activation = Activation.NONE,
        *,
        groups: int = 1,
        residual: Value | None = None,
    ) -> Value:
        out = _slid(x, window, len(weight))
        if groups < 1 or x.width % groups or out.width % groups:
            raise ValueError(f"{x.width} and {out.width} channels are not in {groups} groups")
        require_like(out, residual)
        weight = checked(weight, out.width, *window.size, x.width // groups)
        _, bias = _affine(out.width, None, bias)
        return self._add(Conv(out, x, weight, bias, window, groups, activation, residual))

    def window_pool(
        self, x: Value, window: Window, mode: Pooling, counts_padding: bool = False
    ) -> Value:
        out = _slid(x, window, x.width)
        if mode not in (Pooling.MAX, Pooling.MEAN):
            raise ValueError("a window pools by its max or its mean")
        if not window.always_meets(x.grid):
            raise ValueError(f"{window} sometimes covers nothing but padding")
        return self._add(WindowPool(out, x, window, mode, counts_padding))

    def scale(
        self,
        x: Value,
        scale: Floats | None = None,
        shift: Floats | None = None,
        activation: Activation = Activation.NONE,
        *,
        residual: Value | None = None,
        gate: Value | None = None,
    ) -> Value:
        require_like(_pixels(x), residual)
        if gate is not None:
            require_like(Value(Rows.PIXELS, x.width) if gate.pixels == 1 else x, gate)
        affine = _affine(x.width, scale, shift)
        return self._add(Scale(x.alike(), x, *affine, activation, residual, gate))

    def softmax(self, x: Value, log: bool = False) -> Value:
        return self._add(Softmax(_pixels(x).alike(), x, log))

    def join(self, *parts: Value) -> Value:
        out = parts[0].alike(sum(part.width for part in parts))
        if out.rows is Rows.TOKENS:
            raise ValueError("only pixels and heads can be joined")
        require_like(out, *(part.alike(out.width) for part in parts))
        return self._add(Join(out, parts))

    def flatten(self, x: Value, for_head: bool = False) -> Value:
        rows = Rows.SEQUENCES if for_head else Rows.PIXELS
        return self._add(Flatten(Value(rows, _pixels(x).pixels * x.width), x))

    def patches(self, x: Value, table: Floats) -> Value:
        if self._max_length or len(table) < _pixels(x).pixels:
            raise ValueError("an item has one set of tokens, with one for each of its patches")
        self._max_length = len(table)
        table = checked(table, len(table), x.width)
        return self._add(Patches(Value(Rows.TOKENS, x.width), x, table))

    def build(self) -> Program:
        largest = max(op.out.pixels * op.out.width for op in self._ops)
        tokens = self._max_length or -(-largest // _NUMBERS_PER_TOKEN)
        return Program(tuple(self._ops), tokens, form=self._form)

    def _add(self, op: Op) -> Value:
        if not (op.inputs or isinstance(op, Feed)):
            raise ValueError("items have no token ids to look up")
        self._ops.append(op)
        return op.out


def _pixels(x: Value) -> Value:
    if x.rows is not Rows.PIXELS:
        raise ValueError(f"{x} has no pixels")
    return x


def _slid(x: Value, window: Window, width: int) -> Value:
    grid, (top, left, bottom, right) = window.over(_pixels(x).grid), window.padding
    padded = (x.grid[0] + top + bottom) * (x.grid[1] + left + right) * x.width
    if max(padded, grid[0] * grid[1] * width) > MOST_ITEM_NUMBERS:
        raise ValueError(f"with its padding, an item has over {MOST_ITEM_NUMBERS:,} numbers")
    return Value(Rows.PIXELS, width, grid)


def _affine(width: int, scale: Floats | None, shift: Floats | None) -> tuple[Floats, Floats]:
    return (
        np.ones(width, np.float32) if scale is None else checked(scale, width),
        np.zeros(width, np.float32) if shift is None else checked(shift, width),
    )
