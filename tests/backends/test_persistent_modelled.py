"""The persistent kernel with no GPU: on a model of one, and compiled for Hopper."""

import os

import pytest

pytest.importorskip("triton")

from tests.backends import persistent_table
from tests.backends.modelled_kernel import use_model
from tests.backends.persistent_table import CASES, PAGED, always
from tests.backends.pretend_gpu import pretend

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("TRITON_INTERPRET") != "1", reason="there is a GPU, which runs it for real"
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("case", CASES + PAGED, ids=lambda case: case.name)
def test_a_pass_matches_the_reference(case, monkeypatch, caplog):
    backend = pretend(monkeypatch, "fp16")
    use_model(monkeypatch, blocks=5)
    asked = always(monkeypatch, "persistent")
    with caplog.at_level("INFO", "crosslane"):
        persistent_table.check(case, backend)
    assert not caplog.messages
    assert len(asked) == (2 if case.paged else 3)
