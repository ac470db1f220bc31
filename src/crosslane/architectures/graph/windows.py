"""The operators that slide a window over the pixels, or gather them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from crosslane.architectures.graph.imported import Places
from crosslane.architectures.graph.tensors import (
    LAYOUT,
    MIXES,
    MOST_NUMBERS,
    Data,
    Given,
    Tensor,
    UnsupportedError,
    axes_last,
    is_ramp,
    ramp,
    require_size,
)
from crosslane.architectures.graph.uses import Use, within
from crosslane.program import Pooling, Value, Window
from crosslane.program.item_builder import MOST_ITEM_NUMBERS

_DIMENSIONS = "only 1-D and 2-D are supported"
_PADDING = "it may only add a finite constant, around the pixels"
_MOST_TAPS = 2**28  # over all of a sample's pixels


@dataclass(frozen=True)
class _Image:
    """A tensor of [1, channels, height, width]. One with no height is given a height of 1."""

    tensor: Tensor
    columns: Places  # of each channel
    is_turned: bool  # the value's grid is (width, height)

    @classmethod
    def of(cls, use: Use, x: Data) -> "_Image":
        if len(x.shape) not in (3, 4):
            raise UnsupportedError(_DIMENSIONS)
        x, pixels, columns = use.writer.along(x, [1])
        if x.shape[0] == 1:
            plane = pixels.reshape(-1, x.shape[-1])
            for is_turned, each in enumerate((plane, plane.T)):
                if each.shape == x.value.grid and is_ramp(each):
                    return cls(x, columns, bool(is_turned))
        raise UnsupportedError(LAYOUT)

    def pair(self, sizes: Sequence[int], height: int) -> tuple[int, int]:
        """From one for each spatial axis to one for each axis of the grid."""
        if len(sizes) != len(self.tensor.shape) - 2:
            raise ValueError(f"{list(sizes)} is not one number for each spatial axis")
        first, second = (height, *sizes)[-2:]
        return (second, first) if self.is_turned else (first, second)

    def padding(self, pads: Sequence[int]) -> tuple[int, int, int, int]:
        half = len(pads) // 2
        return (*self.pair(pads[:half], 0), *self.pair(pads[half:], 0))

    def result(self, value: Value, columns: Places) -> Tensor:
        plane = ramp(*value.grid).T if self.is_turned else ramp(*value.grid)
        places = (plane * value.width + columns[:, None, None])[None]
        return Tensor(places if len(self.tensor.shape) == 4 else places[:, :, 0], value)


def conv(use: Use) -> Data:
    weight, groups = use.constant(1), use.get("group", 1)
    image = _Image.of(use, use.data())
    window, x = _window(use, image, weight.shape[2:]), image.tensor
    if list(use.get("kernel_shape", weight.shape[2:])) != list(weight.shape[2:]):
        raise ValueError("its kernel_shape is not that of its weight")
    if weight.shape[1] * groups != x.shape[1]:
        raise ValueError(f"its weight takes {weight.shape[1] * groups} channels, not {x.shape[1]}")
    weight = weight.reshape(*weight.shape[:2], -1, weight.shape[-1])
    weight = weight.transpose(0, *((3, 2) if image.is_turned else (2, 3)), 1)
    if not is_ramp(image.columns):
        if groups == 1:
            weight = weight.take(np.argsort(image.columns), axis=3)
        elif ordered := use.writer.like(x, image.result(x.value, ramp(x.value.width))):
            x = ordered
        else:
            raise UnsupportedError(LAYOUT)
    require_size(*window.over(x.value.grid), len(weight))
    value = use.writer.conv(x.value, weight, use.optional(2), window, groups=groups)
    return image.result(value, ramp(value.width))


def pool(use: Use) -> Data:
    image = _Image.of(use, use.data())
    window, x = _window(use, image, use.get("kernel_shape")), image.tensor.value
    counts_padding = bool(use.get("count_include_pad") and any(window.padding))
    extra = _overhang(window, x) if use.get("ceil_mode") else (0, 0)
    if counts_padding and any(extra):  # the padding counts, and the overhang does not
        x, counts_padding = _padded(use, x, window.padding), False
        window = replace(window, padding=(0, 0, 0, 0))
    top, left, bottom, right = window.padding
    window = replace(window, padding=(top, left, bottom + extra[0], right + extra[1]))
    if window.over(x.grid) == window.dilation == (1, 1) and not (counts_padding or top or left):
        window = Window((min(window.size[0], x.grid[0]), min(window.size[1], x.grid[1])), x.grid)
    if math.prod(window.over(x.grid)) * window.taps > _MOST_TAPS:
        raise UnsupportedError(f"its windows have over {_MOST_TAPS:,} taps in all")
    if not window.always_meets(x.grid):
        raise UnsupportedError("a window covers nothing but padding")
    value = use.writer.window_pool(x, window, _mode(use), counts_padding)
    return image.result(value, image.columns)


def pad(use: Use) -> Data:
    rank = len(use.data().shape)
    pads = np.zeros((2, rank), np.int64)
    axes = [within(axis, rank) for axis in use.setting("axes", 3, range(rank))]
    pads[:, axes] = np.reshape(use.setting("pads", 1), (2, -1))
    if not pads.any():
        return use.data()
    filler = np.asarray(use.setting("value", 2, 0)).item()
    is_constant = use.get("mode", "constant") == "constant" and math.isfinite(filler)
    if not is_constant or pads[:, :2].any() or pads.min() < 0:
        raise UnsupportedError(_PADDING)
    image = _Image.of(use, use.data())
    x, padding = image.tensor.value, image.padding(pads[:, 2:].ravel().tolist())
    value = _padded(use, x, padding)
    if filler:
        ones, scale = np.ones(x.width, np.float32), use.writer.scale
        inside = _padded(use, scale(x, 0 * ones, ones), padding)
        value = scale(inside, -filler * ones, filler * ones, residual=value)
    return image.result(value, image.columns)


def global_pool(use: Use) -> Data:
    return _reduced(use, range(2, len(use.data().shape)), keeps=True)


def reduce(use: Use) -> Data:
    if not (axes := use.setting("axes", 1)):
        if use.get("noop_with_empty_axes"):
            return use.data()
        raise UnsupportedError(MIXES)
    return _reduced(use, sorted({use.axis(axis) for axis in axes}), use.get("keepdims", 1))


def _reduced(use: Use, axes: Sequence[int], keeps: bool) -> Data:
    x = use.data()
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    shape = kept if keeps else [x.shape[axis] for axis in others]
    if (count := x.places.size // math.prod(shape)) == 1:
        return x.viewed(x.places.reshape(shape))
    if isinstance(x, Given):
        x = use.writer.along(x, others[1:]).tensor
    width, (height, across) = x.value.width, x.value.grid
    pixels, columns = np.divmod(axes_last(x.places, axes), width)
    choices = {
        (height, across): 0 * pixels,
        (height, 1): pixels % across,
        (1, across): pixels // across,
    }
    for size, pixel in choices.items():
        places = pixel * width + columns
        if math.prod(size) == count and (places == places[..., :1]).all():
            value = use.writer.window_pool(x.value, Window(size), _mode(use))
            return Tensor(places[..., 0].reshape(shape), value)
    if _mode(use) is not Pooling.MEAN:
        raise UnsupportedError(LAYOUT)
    x, pixels, _ = use.writer.along(x, axes)
    weight = np.full((1, count), 1 / count, np.float32)
    return Tensor(pixels.reshape(shape), use.writer.linear(x.value, weight))


def _mode(use: Use) -> Pooling:
    return Pooling.MAX if "Max" in use.node.op else Pooling.MEAN


def _padded(use: Use, x: Value, padding: tuple[int, int, int, int]) -> Value:
    """A Conv that copies each channel. One that follows takes over its padding."""
    ones = np.ones((x.width, 1, 1, 1), np.float32)
    return use.writer.conv(x, ones, None, Window((1, 1), padding=padding), groups=x.width)


def _window(use: Use, image: _Image, sizes: Sequence[int]) -> Window:
    extents, ones = image.tensor.shape[2:], [1] * len(sizes)
    strides, dilations = use.get("strides", ones), use.get("dilations", ones)
    if not all(0 < number <= MOST_NUMBERS for number in (*sizes, *strides, *dilations)):
        raise ValueError("a size, a stride or a dilation is out of range")
    pads, auto = use.get("pads", [0] * 2 * len(sizes)), use.get("auto_pad", "NOTSET")
    if auto in ("SAME_UPPER", "SAME_LOWER"):
        totals = [
            max((extent - 1) // stride * stride + (size - 1) * dilation + 1 - extent, 0)
            for extent, size, stride, dilation in zip(
                extents, sizes, strides, dilations, strict=True
            )
        ]
        less, more = [total // 2 for total in totals], [-(-total // 2) for total in totals]
        pads = less + more if auto == "SAME_UPPER" else more + less
    elif auto not in ("NOTSET", "VALID", ""):
        raise ValueError(f"there is no auto_pad {auto!r}")
    top, left, bottom, right = padding = image.padding(pads)
    height, width = image.tensor.value.grid
    padded = height + abs(top) + abs(bottom), width + abs(left) + abs(right)
    require_size(*padded)
    if math.prod(padded) * image.tensor.value.width > MOST_ITEM_NUMBERS:
        raise UnsupportedError(f"with its padding, a sample has over {MOST_ITEM_NUMBERS:,} numbers")
    return Window(image.pair(sizes, 1), image.pair(strides, 1), padding, image.pair(dilations, 1))


def _overhang(window: Window, x: Value) -> tuple[int, int]:
    """The further padding that ceil_mode needs. No window may start beyond the last pixel."""

    def on(axis: int) -> int:
        stride, end = window.stride[axis], window.padding[axis] + x.grid[axis]
        room = end + window.padding[axis + 2] - (window.size[axis] - 1) * window.dilation[axis] - 1
        return -room % stride if room + -room % stride < end else 0

    return on(0), on(1)
