"""Fitting learned position embeddings to another grid, as PyTorch's `interpolate` does."""

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Floats, Grid


def bicubic(table: Floats, grid: Grid, antialias: bool) -> Floats:
    """From [rows, columns, width] to [*grid, width], with the corners not aligned."""
    if table.shape[:2] == grid:
        return table
    down, across = (_weights(table.shape[axis], grid[axis], antialias) for axis in (0, 1))
    rows = np.einsum("ij,jkw->ikw", down, table)
    return np.asarray(np.einsum("lk,ikw->ilw", across, rows), np.float32)


def _weights(old: int, new: int, antialias: bool) -> NDArray[np.float64]:
    """[new, old]. The two modes differ in their cubic, and in how they treat the edges."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    if antialias:
        weights = _cubic((np.arange(old) - centres) / max(old / new, 1), -0.5)
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))
    taps = np.arange(-2, old + 2)
    return np.asarray(_cubic(taps - centres, -0.75) @ np.eye(old)[taps.clip(0, old - 1)])


def _cubic(distance: NDArray[np.float64], a: float) -> NDArray[np.float64]:
    """Keys's kernel."""
    x = np.abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))
