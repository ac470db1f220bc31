"""What only a real GPU shows: streams, graphs, and going on after a capture has failed."""

from functools import partial

import pytest
import torch

from crosslane import CrosslaneError, kernels
from crosslane.backends import open_backends
from tests.backends import item_table, op_table
from tests.own_kernels import samples

pytestmark = pytest.mark.gpu

LINEAR = next(case for case in op_table.CASES if case.name == "linear-gelu")
CONV = item_table.Case("conv", partial(item_table.residual_case, 4))

waits = samples.spoiled(lambda out, *_: out[0, 0].item())


@pytest.fixture
def backend():
    return open_backends("cuda", "fp16")[0]


def test_right_kernels_pass():
    assert kernels.check("linear", samples.linear) == 4 * 3 * 3
    assert kernels.check("conv", samples.conv) == 7 * 2 * 3


def test_a_kernel_on_another_stream_is_rejected():
    other = torch.cuda.Stream()

    def elsewhere(out, x, weight, bias, activation):
        if activation != "none":
            return NotImplemented
        if not torch.cuda.is_current_stream_capturing():
            return samples.plain(out, x, weight, bias, activation)
        with torch.cuda.stream(other):
            out.zero_()
        return bias.clone()  # so that the graph is not empty

    with pytest.raises(CrosslaneError, match="CUDA graph"):
        kernels.check("linear", elsewhere)


def test_the_model_loads_beside_kernels_that_are_rejected(backend):
    kernels.register("linear", waits, name="waits")
    kernels.register("linear", samples.spoiled(lambda out, *_: out[-1].zero_()), name="wrong")
    kernels.register("linear", samples.plain, name="right")
    op_table.check(LINEAR, backend, [(17, 15, 3)])
    (choice,) = kernels.choices()
    assert "cannot be captured" in choice.left_out["waits"]
    assert "gave out[" in choice.left_out["wrong"]
    assert choice.microseconds["right"] > 0
    torch.cuda.empty_cache()  # neither the allocator nor the generator is left in mid-capture
    assert torch.rand(4, device="cuda").max() < 1


def test_a_winner_runs_in_the_models_graphs(backend, monkeypatch):
    from crosslane.backends.cuda.own import contest
    from examples.kernels import triton_linear

    times = iter(range(100))  # the built-in kernel is timed last
    monkeypatch.setattr(contest, "time_launch", lambda _: next(times))
    kernels.register("linear", triton_linear.linear, name="mine")
    kernels.register("conv", samples.conv, name="mine")
    op_table.check(LINEAR, backend, [(17, 15, 3)])
    item_table.check(CONV, backend, [2])
    assert [choice.chosen for choice in kernels.choices()] == ["mine", "mine"]
