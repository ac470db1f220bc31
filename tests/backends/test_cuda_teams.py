"""Hopper's own Linear kernels. Triton's interpreter cannot run them, so most of this needs one."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("triton")

import torch

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.kernels import fp8_linear, linear
from crosslane.backends.cuda.kernels.activation import ACTIVATIONS
from crosslane.backends.cuda.kernels.fp8_linear import FP8
from crosslane.backends.cuda.kernels.team_linear import Handover, Turns
from crosslane.program import Activation

GPUS = {
    "ampere": capabilities.of_nvidia((8, 0)),
    "hopper": capabilities.of_nvidia((9, 0)),
    "blackwell": capabilities.of_nvidia((10, 0)),
    "mi300": capabilities.of_amd("gfx942"),
}


def skip_without_hopper():
    if not capabilities.of(torch.device("cuda")).warp_groups:
        pytest.skip("this GPU is not a Hopper")


def operands(device, rows, depth, columns, dtype, out_dtype, activation=Activation.NONE):
    empty = partial(torch.empty, device=device)
    kind, wide = (fp8_linear, torch.float16) if dtype == FP8 else (linear, dtype)
    return kind.Operands(
        empty(rows, columns, dtype=out_dtype), empty(rows, depth, dtype=dtype),
        empty(columns, depth, dtype=dtype), empty(columns, dtype=wide), activation,
    ).randomized(torch.Generator(device).manual_seed(0))  # fmt: skip


def worst_row(got, want):
    return ((got.float() - want).norm(dim=1) / want.norm(dim=1)).max().item()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=str)
def test_they_are_offered_only_on_hopper_and_not_for_fp32(gpu, dtype, monkeypatch):
    monkeypatch.setattr(capabilities, "of", lambda _: GPUS[gpu])
    for out_dtype, offered in [(torch.float16, gpu == "hopper"), (torch.float32, False)]:
        found = operands("cpu", 2048, 1024, 128, dtype, out_dtype).candidates()
        assert (Turns() in found, Handover() in found) == (offered, offered)


@pytest.mark.gpu
@pytest.mark.parametrize("candidate", [Turns(), Handover()], ids=str)
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "activation", "tolerance"),
    [
        (torch.float16, torch.float16, Activation.NONE, 2e-3),
        (torch.float16, torch.float16, Activation.GELU, 2e-3),
        (torch.bfloat16, torch.bfloat16, Activation.RELU, 1e-2),
        (FP8, torch.float16, Activation.NONE, 4e-3),
        (FP8, FP8, Activation.GELU, 6e-2),
    ],
    ids=str,
)
def test_every_row_is_right_and_none_is_added(candidate, dtype, out_dtype, activation, tolerance):
    skip_without_hopper()
    # Many tiles for each program; ragged ends; and a single step, with programs to spare.
    for rows, depth, columns in [(32768, 768, 768), (20016, 336, 400), (1040, 32, 256)]:
        whole = operands("cuda", rows + 16, depth, columns, dtype, out_dtype, activation)
        o = replace(whole, out=whole.out[:rows], x=whole.x[:rows])
        before, after = o.factors if dtype == FP8 else (1, 1)
        want = ACTIVATIONS[activation](o.x.float() @ o.weight.float().T * before + o.bias) * after
        launch = candidate.bind(o)
        for _ in range(10):  # a race may not show at once
            whole.out.fill_(torch.nan)
            launch()
            assert worst_row(o.out, want) < tolerance
        assert whole.out[rows:].float().isnan().all()


def test_the_back_end_loads_with_a_triton_that_has_no_gluon():
    script = """if True:
        import sys
        sys.modules["triton.experimental.gluon.nvidia.hopper"] = None
        from crosslane.backends.cuda import backend, capabilities
        able = capabilities.of_nvidia((9, 0))
        assert able.bulk_copies and not able.warp_groups
    """
    subprocess.run([sys.executable, "-c", script], check=True)
