"""ONNX's tensors, laid over a Program's values.

A value is [pixels, channels] for each sample, and a tensor has any shape. So a tensor carries
`places`, an array of its shape at a batch of one, which says where in the value each number is.
Reshapes and transposes happen to that array alone. A later op absorbs them into its weights, or the
host does as it copies an input or an output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from crosslane.architectures.graph.imported import Places, Source
from crosslane.program import ItemBuilder, Op, Rows, Value

MOST_NUMBERS = 2**26  # of one sample, in any tensor
_WIDEST_SHUFFLE = 4096  # columns that a matrix may put in another order

MIXES = "it mixes the samples of a batch"
LAYOUT = "it needs pixels and channels to change places"


class UnsupportedError(Exception):
    """Why a node, which may well be valid ONNX, cannot be imported."""


@dataclass(frozen=True, eq=False)
class Laid:
    places: Places  # each once. At a larger batch, the samples follow each other on axis 0.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    def viewed(self, places: Places) -> Self:
        return type(self)(**{**vars(self), "places": places})


@dataclass(frozen=True, eq=False)
class Given(Laid):
    """An input that is not yet fed, so that it can still take whichever layout is wanted."""

    name: str


@dataclass(frozen=True, eq=False)
class Tensor(Laid):
    value: Value

    def of(self, value: Value) -> "Tensor":
        return Tensor(self.places, value)


Data = Given | Tensor


class Lines(NamedTuple):
    """A tensor in which some axes run along the value's rows."""

    tensor: Tensor
    pixels: Places  # for each place on the other axes
    columns: Places  # for each place on those axes, in one dimension


def ramp(*shape: int) -> Places:
    require_size(*shape)
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def is_ramp(places: Places) -> bool:
    return np.array_equal(places, ramp(*places.shape))


def require_size(*shape: int) -> None:
    if min(shape, default=1) < 1 or math.prod(shape) > MOST_NUMBERS:
        raise UnsupportedError(f"a sample must have 1 to {MOST_NUMBERS:,} numbers in each tensor")


def axes_last(places: Places, axes: Sequence[int]) -> Places:
    """With those axes as one, after the others."""
    moved = np.moveaxis(places, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: places.ndim - len(axes)], -1)


class Writer(ItemBuilder):
    def __init__(self) -> None:
        super().__init__(np.float32)
        self.sources: dict[Value, Source] = {}
        self._feeds: dict[object, Value] = {}

    @property
    def ops(self) -> list[Op]:
        return self._ops

    def settled(self, x: Data, axis: int) -> Tensor:
        """If there is still a choice, that axis becomes the channels."""
        if isinstance(x, Tensor):
            return x
        return self.along(x, [axis] if 0 < axis < len(x.shape) else range(1, len(x.shape))).tensor

    def flat(self, x: Tensor) -> Tensor:
        return x if x.value.pixels == 1 else x.of(self.flatten(x.value))

    def along(self, x: Data, axes: Sequence[int]) -> Lines:
        if 0 in axes:
            raise UnsupportedError(MIXES)
        width = math.prod(x.shape[axis] for axis in axes)
        if isinstance(x, Given):
            order = axes_last(ramp(*x.shape), axes)
            grid = math.prod(order.shape[:-2]), order.shape[-2]
            places = _inverse(order).reshape(x.shape)
            x = self._fed(x, Tensor(places, Value(Rows.PIXELS, width, grid)))
        elif width == x.places.size:
            x = self.flat(x)
        lines = axes_last(x.places, axes)
        pixels, columns = lines[..., 0] // width, lines.reshape(-1, width)[0] % width
        if width != x.value.width or (lines != pixels[..., None] * width + columns).any():
            raise UnsupportedError(LAYOUT)
        return Lines(x, pixels, columns)

    def like(self, x: Data, model: Tensor) -> Tensor | None:
        """`x` in the layout of `model`, which has its shape, if it can be had."""
        if isinstance(x, Given):
            return self._fed(x, model)
        if model.value.pixels == 1:
            x = self.flat(x)
        if x.value.grid != model.value.grid:
            return None
        if np.array_equal(x.places, model.places):
            return x
        width = x.value.width
        sources = _order(x, model).reshape(-1, width) - ramp(x.value.pixels, 1) * width
        if width > _WIDEST_SHUFFLE or (sources != sources[0]).any():
            return None
        return model.of(self.linear(x.value, np.eye(width, dtype=np.float32)[sources[0]]))

    def side_by_side(self, parts: Sequence[Tensor]) -> tuple[Value, list[Places]]:
        """One value that holds them all, and where each one's numbers are in it."""
        if len({part.value.grid for part in parts}) > 1:
            parts = [self.flat(part) for part in parts]
        if len(parts) == 1:
            return parts[0].value, [parts[0].places]
        value, start, places = self.join(*(part.value for part in parts)), 0, []
        for part in parts:
            pixels, columns = np.divmod(part.places, part.value.width)
            places.append(pixels * value.width + start + columns)
            start += part.value.width
        return value, places

    def _fed(self, x: Given, model: Tensor) -> Tensor:
        """An item holds a copy of an input for each layout that is wanted."""
        grid, width = model.value.grid, model.value.width
        order = _order(x, model)
        key = x.name, grid, width, order.tobytes()
        if key not in self._feeds:
            is_plain = is_ramp(order)
            planar = not is_plain and is_ramp(order.reshape(-1, width).T)
            self._feeds[key] = value = self.feed(grid, width, planar=planar)
            self.sources[value] = Source(x.name, None if is_plain or planar else order)
        return model.of(self._feeds[key])

    def _add(self, op: Op) -> Value:
        require_size(op.out.pixels, op.out.width)
        if any(isinstance(each, np.ndarray) and np.isnan(each).any() for each in vars(op).values()):
            raise UnsupportedError("its weights hold NaN")  # which a later Relu could hide
        return super()._add(op)


def _order(x: Laid, model: Laid) -> Places:
    """For each place of `model`, that of the same number of `x`."""
    order = np.empty(x.places.size, np.int32)
    order[model.places] = x.places
    return order


def _inverse(places: Places) -> Places:
    return _order(Laid(ramp(*places.shape)), Laid(places))
