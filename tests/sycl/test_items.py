"""The op table for items, and models that take images."""

from functools import partial

import numpy as np
import pytest

import crosslane
from crosslane.program import Window
from tests.backends import item_table
from tests.backends.item_table import SAME, Case, conv_case
from tests.conftest import Target
from tests.tiny_checkpoints import cosines
from tests.tiny_vision import FAMILIES, picture, save_vision, table

CASES = [
    *item_table.CASES,
    Case("conv-wide-groups", partial(conv_case, (6, 7), 18, 120, SAME, 3)),
    Case("conv-1x1-wide-groups", partial(conv_case, (6, 7), 80, 66, Window((1, 1)), 2)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(backend, case):
    item_table.check(case, backend)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_model_matches_the_reference(backend, tmp_path, family):
    folder, images = save_vision(tmp_path, family), [picture(seed) for seed in range(3)]
    target = Target(backend.device, backend.precision)
    with target.load(folder) as ours, crosslane.load(folder, "reference") as reference:
        assert cosines(ours.embed(images), reference.embed(images)).min() > target.least_cosine
        got, want = (table(model.classify(images)) for model in (ours, reference))
    np.testing.assert_allclose(got, want, atol=target.score_tolerance)
