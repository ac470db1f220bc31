"""Items: inputs of one fixed size, such as images, and the windows that slide over their pixels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Grid = tuple[int, int]  # height, width
Items = NDArray[np.uint8 | np.float32]  # [count, Form.size], contiguous


@dataclass(frozen=True)
class Form:
    """What each item of a batch is: so many numbers of one type."""

    dtype: type[np.uint8] | type[np.float32]
    size: int

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Window:
    """Tap (i, j) of output pixel (y, x) is the input's pixel (y, x) * stride + (i, j) * dilation,
    less the padding at the top and left.
    """

    size: Grid
    stride: Grid = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: Grid = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def over(self, grid: Grid) -> Grid:
        """The grid of the result."""
        if min(*self.size, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise ValueError(f"{self} has a size, stride or dilation below 1, or negative padding")
        height, width = self._places(grid, 0), self._places(grid, 1)
        if min(height, width) < 1:
            raise ValueError(f"{self} does not fit in a grid of {grid}")
        return height, width

    def always_meets(self, grid: Grid) -> bool:
        """Whether it has a tap inside the grid wherever it stands."""
        for axis, places in enumerate(self.over(grid)):
            starts = np.arange(places)[:, None] * self.stride[axis] - self.padding[axis]
            taps = starts + np.arange(self.size[axis]) * self.dilation[axis]
            if not ((taps >= 0) & (taps < grid[axis])).any(axis=1).all():
                return False
        return True

    def _places(self, grid: Grid, axis: int) -> int:
        padded = grid[axis] + self.padding[axis] + self.padding[axis + 2]
        reach = (self.size[axis] - 1) * self.dilation[axis] + 1
        return (padded - reach) // self.stride[axis] + 1
