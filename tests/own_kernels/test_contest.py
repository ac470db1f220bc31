"""Registered kernels in a model, on the pretend GPU. The tests say how long each launch takes."""

import os
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import torch

from crosslane import CrosslaneError, kernels
from crosslane.backends.cuda import lanes, tuning
from crosslane.backends.cuda.own import checking, contest
from crosslane.errors import DeviceError
from crosslane.program import Activation
from tests.backends import item_table, op_table
from tests.backends.pretend_gpu import pretend
from tests.own_kernels import samples

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="there is a real GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


def two_layers(b, rng):
    x = op_table.embed(b, rng, 64)
    for _ in range(2):
        x = op_table.linear(b, rng, x, 64, Activation.GELU)


LAYERS = op_table.Case("two-layers", two_layers)
CONV = item_table.Case("conv", partial(item_table.residual_case, 4))


class Rig:
    """A built-in kernel takes 10 us."""

    def __init__(self, monkeypatch):
        self.backend = pretend(monkeypatch, "fp16")
        self.calls, self.timings, self._took = Counter(), 0, None
        stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        for module in (contest, tuning):
            monkeypatch.setattr(module, "setup_stream", lambda _: stream)
            monkeypatch.setattr(module, "time_launch", self._time)
            monkeypatch.setattr(module, "workspace_of", lambda _: 0)

    def _time(self, launch):
        self._took, self.timings = 10, self.timings + 1
        launch()
        return self._took / 1000

    def register(self, name, microseconds, kernel=samples.plain):
        def counted(out, x, weight, bias, activation):
            self._took = microseconds
            self.calls[name] += 1
            return kernel(out, x, weight, bias, activation)

        kernels.register("linear", counted, name=name)

    def run(self):
        """Load a model, and return who was called for one batch, which must come out right."""
        lane = self.backend.compile(LAYERS.program(), 16)
        lane.run(LAYERS.batch((9,)))
        self.calls.clear()
        op_table.assert_rows_match(lane.run(LAYERS.batch((5, 7))), LAYERS, (5, 7), "fp16")
        lane.close()
        return self.calls


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


def wrong_if(condition):
    return samples.spoiled(lambda out, *_: condition(out) and out[-1].zero_())


def test_the_fastest_right_kernel_is_used_and_the_rest_are_explained(rig, caplog):
    rig.register("slow", 11)
    rig.register("fast", 4)
    rig.register("wrong", 1, wrong_if(lambda out: True))
    rig.register("raises", 1, lambda *_: 1 / 0)
    rig.register("shy", 1, lambda *_: NotImplemented)
    assert rig.run() == {"fast": 2}
    assert rig.timings == 3  # once for both layers

    (choice,) = kernels.choices()
    assert choice.shape.startswith("linear out=float16[16,64] x=float16[16,64]")
    assert (choice.chosen, [*choice.microseconds.values()]) == ("fast", pytest.approx([10, 11, 4]))
    assert choice.left_out.keys() == {"wrong", "raises", "shy"}
    for words in ("chose fast", "slow: 11.0 us", "shy: declined", "wrong: rejected", "ZeroDiv"):
        assert words in str(choice)
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [text.split()[2] for text in warnings] == ["wrong", "raises"]
    assert "gave out[" in warnings[0]


def test_a_kernel_that_is_no_faster_is_not_used(rig):
    rig.register("tied", 10)
    assert not rig.run()
    assert kernels.choices()[0].chosen.startswith("built-in")


@pytest.mark.parametrize("rows", [67, 16], ids=["a ragged shape", "the model's shape"])
def test_being_wrong_at_one_shape_is_enough(rig, rows):
    rig.register("mine", 1, wrong_if(lambda out: len(out) == rows))
    assert not rig.run()
    assert f"rejected: at linear out=float16[{rows}," in kernels.choices()[0].left_out["mine"]


def test_a_kernel_that_cannot_be_captured_is_rejected(rig, monkeypatch):
    def recorded(*_):
        raise DeviceError("cannot be captured in a CUDA graph")

    monkeypatch.setattr(checking, "recorded", recorded)
    rig.register("mine", 1)
    assert not rig.run()
    assert "it cannot be captured" in kernels.choices()[0].left_out["mine"]


def test_a_kernel_that_allocates_too_much_is_left_out(rig, monkeypatch):
    monkeypatch.setattr(contest, "workspace_of", lambda _: 2**30)
    rig.register("mine", 1)
    assert not rig.run()
    assert "allocates 1024 MiB" in kernels.choices()[0].left_out["mine"]


def test_declining_what_it_was_chosen_for_is_an_error(rig):
    def fickle(*arguments):
        return NotImplemented if kernels.choices() else samples.plain(*arguments)

    rig.register("mine", 1, fickle)
    with pytest.raises(CrosslaneError, match="mine returned NotImplemented"):
        rig.run()


def test_stored_choices_neither_hide_a_kernel_nor_hold_one(rig, monkeypatch, tmp_path):
    def stored():
        return [path.read_text() for path in tmp_path.glob("crosslane/kernels/*")]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(lanes, "choose", tuning.choose)
    monkeypatch.setattr(tuning, "choices", lambda _: tuning.Choices("pretend"))
    rig.run()
    (before,) = stored()

    edited = []  # as if in a file that it reads: the function stays the same
    rig.register("mine", 1, wrong_if(lambda _: edited))
    assert rig.run() == {"mine": 2}
    edited.append(True)
    assert not rig.run()
    rig.register("mine", 1)  # replaces it
    assert rig.run() == {"mine": 2}
    assert not kernels.choices()[0].left_out
    assert stored() == [before]


def test_a_loaded_model_keeps_the_kernels_that_it_had(rig):
    lane = rig.backend.compile(LAYERS.program(), 16)
    rig.register("late", 1)
    rig.backend.compile_offline(LAYERS.program(), lane).run(LAYERS.batch((9,)))
    assert not rig.calls


def test_a_conv_kernel_is_used_where_it_takes_the_options(rig, monkeypatch):
    times = iter([1, 2])  # the user's, and then the built-in one
    monkeypatch.setattr(contest, "time_launch", lambda _: next(times))
    kernels.register("conv", samples.conv)
    kernels.register("conv", lambda out, x, weight, bias, activation: 1 / 0, name="simple")
    item_table.check(CONV, rig.backend, [2])
    (choice,) = kernels.choices()
    assert choice.chosen == "tests.own_kernels.samples.conv"
    assert choice.left_out == {"simple": "declined: it has no parameter padding"}
