"""The op table on a real GPU, and what the cuda back end promises beyond it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crosslane.backends import open_backend
from crosslane.program import Activation, Linear
from tests.backends import op_table
from tests.backends.op_table import CASES, SHAPES

pytestmark = pytest.mark.gpu

ENCODER = CASES[-2]
BULK = (160, 131, 7, 64) * 7


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(case, precision):
    op_table.check(case, open_backend("cuda", precision), [BULK, *SHAPES, (1,) * 600])


@pytest.mark.parametrize("rows", [16, 512, 2560])
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_every_linear_candidate_is_right(rows, precision):
    import torch

    from crosslane.backends.cuda.kernels.linear import Operands, candidates
    from crosslane.backends.cuda.lowering import DTYPES
    from crosslane.backends.cuda.tuning import is_right

    torch.manual_seed(0)
    shapes = [(rows, 400), (rows, 336), (400, 336), (400,)]
    out, x, weight, bias = (torch.randn(s, device="cuda").to(DTYPES[precision]) for s in shapes)
    operands = Operands(out, x, weight / 18, bias, Activation.GELU)
    for candidate in candidates(operands):
        assert is_right(candidate.bind(operands), operands), candidate


def test_a_nan_weight_reaches_the_result():
    program = ENCODER.program()
    next(op for op in program.ops if isinstance(op, Linear)).weight[5, 5] = np.nan
    assert np.isnan(open_backend("cuda").compile(program).run(ENCODER.batch((9, 20)))).all()


def test_lanes_are_loaded_run_and_closed_side_by_side():
    shapes = [BULK, *SHAPES] * 5
    with ThreadPoolExecutor(4) as threads:
        checks = [
            threads.submit(op_table.check, ENCODER, open_backend("cuda"), shapes) for _ in range(8)
        ]
    assert [check.exception() for check in checks] == [None] * 8


def test_closing_gives_the_memory_back():
    import torch

    before = torch.cuda.memory_allocated()
    lane = open_backend("cuda").compile(ENCODER.program())
    taken = torch.cuda.memory_allocated() - before
    lane.close()
    assert torch.cuda.memory_allocated() <= before < before + taken
