"""The multiplies by a Matrix that tuning chooses among: on a GPU, or in Triton's interpreter."""

import os
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

from crosslane.backends.cuda.kernels import matmul, trial_matrix
from crosslane.backends.cuda.matrices import Run
from crosslane.backends.cuda.memory import Budget
from crosslane.backends.cuda.tuning import is_right
from crosslane.program import Activation, Format
from tests.backends.op_table import QUANTIZED, stored

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda:0")
COLUMNS = 40


def operands(rows, depth, format_):
    """The Matrix gives the last columns of wider tensors."""
    weight = stored(np.random.default_rng(0), COLUMNS, depth, format_)
    run = Run(weight.slabs, torch.float16 if format_ is Format.F32 else None)
    matrix = run.upload(Budget(DEVICE, None).block(run.device_bytes))
    torch.manual_seed(0)
    x, out, gate, residual = (
        torch.randn(rows, width, device=DEVICE).half() for width in (depth, 56, 56, 56)
    )
    bias, live = torch.randn(56, device=DEVICE), torch.tensor([rows], device=DEVICE).int()
    scratch = torch.empty(matmul.parts_floats(rows, depth, 56), device=DEVICE)
    whole = matmul.Operands(
        out, x, matrix, bias, Activation.SILU, gate, residual, live, scratch, torch.float16
    )
    return whole.part(matrix, 56 - COLUMNS), out


@pytest.mark.parametrize(
    ("rows", "depth", "format_"),
    [
        *((rows, 1056, Format.F32) for rows in (2, 3, 33)),
        (130, 96, Format.F32),
        (3, 1056, Format.Q4_0),
        *((2, 1280, format_) for format_ in QUANTIZED),
    ],
)
@torch.inference_mode()
def test_every_candidate_is_right_and_keeps_to_its_columns(rows, depth, format_):
    o, whole = operands(rows, depth, format_)
    others = whole[:, :-COLUMNS].clone()
    for candidate in o.candidates():
        assert is_right(candidate.bind(o), o), candidate
    assert whole[:, :-COLUMNS].equal(others)
    assert not is_right(candidate.bind(replace(o, gate=None)), o)


@pytest.mark.parametrize("format_", [Format.F32, *QUANTIZED], ids=lambda format_: format_.name)
@torch.inference_mode()
def test_a_trial_has_sane_weights_of_its_own(format_, monkeypatch):
    monkeypatch.setattr(trial_matrix, "_MAX_COPIES", 3)
    o, rows = operands(1, 256, format_)[0], torch.arange(COLUMNS, device=DEVICE)
    real = trial_matrix.decoded(o.matrix, rows)
    trial = o.randomized(torch.Generator(DEVICE).manual_seed(0))
    assert trial_matrix.decoded(o.matrix, rows).equal(real)
    assert 0.2 < trial_matrix.decoded(trial.matrix, rows).std() * 256**0.5 < 5
    turns = trial.cold()
    assert len({turn.matrix.low.data_ptr() for turn in turns}) == 3
    assert is_right(trial.candidates()[0].bind(turns[-1]), trial)
