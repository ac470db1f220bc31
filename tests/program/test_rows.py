"""The native passes over rows agree with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from crosslane.program import _rows

SHAPES = array_shapes(min_dims=2, max_dims=2, min_side=1, max_side=20)


@settings(derandomize=True, deadline=None)
@given(arrays(np.float32, SHAPES, elements=st.floats(width=32)))
def test_the_first_row_that_is_not_finite_is_found(rows):
    bad = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    out = np.empty((len(rows) + 2, 1), np.float32)
    assert _rows.deliver(rows, out, 2, False) == (2 + bad[0] if len(bad) else None)


@settings(derandomize=True, deadline=None)
@given(arrays(np.float32, SHAPES, elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_the_start_of_each_row_is_delivered(rows):
    start = rows[:, : -(-rows.shape[1] // 2)].astype(np.float64)
    out = np.full((len(rows) + 2, start.shape[1]), 7, np.float32)
    _rows.deliver(rows, out, 1, False)
    np.testing.assert_array_equal(out[1:-1], start)
    _rows.deliver(rows, out, 1, True)
    norms = np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(out[1:-1], start / np.maximum(norms, 1e-12), atol=1e-6)
    assert (out[[0, -1]] == 7).all()


def test_arrays_that_do_not_fit_are_refused():
    rows = np.ones((2, 4), np.float32)
    for out, at in [(rows.copy(), 1), (np.ones((2, 4)), 0), (np.ones((4, 2), np.float32).T, 0)]:
        with pytest.raises(ValueError, match=r"no room|contiguous rows"):
            _rows.deliver(rows, out, at, False)
