"""The persistent kernel with no GPU: on a model of one, and compiled for Hopper."""

import os
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import torch

from crosslane.backends.cuda import lanes, racing
from crosslane.backends.cuda.persistent import kernel
from crosslane.backends.cuda.persistent.compiler import cubin
from crosslane.backends.cuda.persistent.phases import UnsuitedError
from crosslane.program import Step, Stretch
from tests.backends import op_table, persistent_table
from tests.backends.compiling import CASES as TABLE
from tests.backends.compiling import on_host
from tests.backends.modelled_kernel import use_model
from tests.backends.persistent_table import CASES, PAGED, SCRIPT, SHAPES, always_wins
from tests.backends.pretend_gpu import pretend

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("TRITON_INTERPRET") != "1", reason="there is a GPU, which runs it for real"
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("case", CASES + PAGED, ids=lambda case: case.name)
def test_a_pass_matches_the_reference(case, monkeypatch):
    backend = pretend(monkeypatch, "fp16")
    shared_bytes = 130_000 if "wide" in case.name else 37_000  # so that the slots go round
    launched = use_model(monkeypatch, 5, shared_bytes)
    asked = always_wins(monkeypatch)
    persistent_table.check(case, backend)
    assert len(asked) == (2 if case.paged else 3)
    assert len(launched) == (len(SCRIPT) - 1 if case.paged else len(SHAPES))


@pytest.mark.parametrize(
    ("case", "precision", "cause"),
    [
        (CASES[0], "fp32", "its precision"),
        (TABLE["encoder-78"], "fp16", "no multiple of 32"),
        (TABLE["linear-384x96"], "fp16", "its output"),
        (TABLE["paged-decoder-q8_0"], "fp16", "quantized weights"),
    ],
)
def test_what_it_cannot_do_is_left_to_the_graph(case, precision, cause, monkeypatch):
    use_model(monkeypatch, blocks=5)
    with pytest.raises(UnsuitedError, match=cause):
        kernel_of(case.program(), precision)


def test_a_user_s_kernel_is_not_passed_over(monkeypatch):
    use_model(monkeypatch, blocks=5)
    assert kernel_of(CASES[0].program(), "fp16")
    monkeypatch.setitem(kernel.registered, "mine", SimpleNamespace(op="linear"))
    with pytest.raises(UnsuitedError, match="a user's kernel"):
        kernel_of(CASES[0].program(), "fp16")


@pytest.mark.parametrize("case", [CASES[1], PAGED[0]], ids=lambda case: case.name)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_race_takes_only_a_kernel_that_is_right(case, is_wrong, monkeypatch, caplog):
    """The step's race is run while page 0 holds a sequence."""
    backend, chosen = pretend(monkeypatch, "fp16"), {}
    launched = use_model(monkeypatch, blocks=2)
    if is_wrong:
        monkeypatch.setattr(kernel, "_loaded", lambda *_: lambda *_: None)
    known = SimpleNamespace(get=lambda shape: chosen.get(shape, "link" in shape and "mapped"))
    known.set = chosen.__setitem__
    monkeypatch.setattr(lanes, "choices", lambda _: known)
    monkeypatch.setattr(racing, "soonest", lambda runners, _: [*runners][-1])
    with caplog.at_level("INFO", "crosslane"):
        if case.paged:
            lane, ids = backend.compile_paged(case.program(), 1, 16), [5, 9, 2, 7]
            want = lane.run(Step.through([Stretch(ids, 0, [0], 1)]))
            got = lane.run(Step.through([Stretch(ids[3:], 3, [0], 1)]))
            op_table.assert_close(got, want, case, "fp16", "the last token")
        else:
            op_table.check(case, backend, [(9, 4)])
    assert list(chosen.values()) == ([] if is_wrong else ["a persistent kernel"])
    assert ("disagrees with the graph" in caplog.text) == is_wrong
    assert len(launched) == (1 if is_wrong else 2)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("case", CASES + PAGED, ids=lambda case: case.name)
def test_it_compiles_for_hopper(case, precision, monkeypatch):
    pytest.importorskip("nvidia.cu13")  # NVRTC
    use_model(monkeypatch, blocks=5)
    text = kernel_of(case.program(), precision).source.text(resident=case is CASES[0])
    assert cubin(text, (9, 0)).startswith(b"\x7fELF")


def kernel_of(program, precision):
    lowered, _ = on_host(program, precision, 64)
    return kernel.Persistent.of(program, lowered._layout, lowered.weights, torch.device("cpu"))
