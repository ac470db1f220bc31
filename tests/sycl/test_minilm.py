"""A real model, through the public surface."""

from pathlib import Path

import pytest

import crosslane
from tests.conftest import Target

pytestmark = pytest.mark.hub

NAME = "sentence-transformers/all-MiniLM-L6-v2"
_PROSE = (Path(__file__).parents[2] / "LICENSE").read_text().split("\n\n")
TEXTS = [text for text in _PROSE if text.strip()][:24]


@pytest.fixture(scope="module")
def expected(device, hub_model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(hub_model(NAME), device="cpu").encode(TEXTS)


@pytest.mark.parametrize(
    ("names", "precision"), [("sycl", "fp32"), ("sycl", "fp16"), ("sycl,cpu", "fp32")]
)
def test_minilm_is_within_its_bound(expected, names, precision):
    with crosslane.load(NAME, names, precision) as model:
        for priority in ("online", "offline"):
            cosines = (model.embed(TEXTS, priority=priority) * expected).sum(axis=1)
            assert cosines.min() >= Target(names, precision).least_cosine
        assert model.status().lanes[0].device == "sycl:0"
        assert not any(lane.problem for lane in model.status().lanes)
