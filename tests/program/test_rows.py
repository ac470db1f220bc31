"""The native passes over rows agree with NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from crosslane.program import _rows

SHAPES = array_shapes(min_dims=2, max_dims=2, min_side=1, max_side=20)


@settings(derandomize=True, deadline=None)
@given(arrays(np.float32, SHAPES, elements=st.floats(width=32)))
def test_the_first_row_that_is_not_finite_is_found(rows):
    bad = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    assert _rows.first_not_finite(rows) == (bad[0] if len(bad) else None)


@settings(derandomize=True, deadline=None)
@given(arrays(np.float32, SHAPES, elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_the_start_of_each_row_is_normalized_in_place(rows):
    width, before = -(-rows.shape[1] // 2), rows.astype(np.float64)
    norms = np.linalg.norm(before[:, :width], axis=1, keepdims=True)
    _rows.normalize(rows[:, :width])
    want = before[:, :width] / np.maximum(norms, 1e-12)
    np.testing.assert_allclose(rows[:, :width], want, atol=1e-6)
    np.testing.assert_array_equal(rows[:, width:], before[:, width:])
