"""The op table on a real GPU, and what the cuda back end promises beyond it."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from crosslane.backends import open_backends
from crosslane.program import Activation, Linear
from tests.backends import op_table, paged_table
from tests.backends.op_table import CASES, SHAPES

pytestmark = pytest.mark.gpu

ENCODER = CASES[-2]
BULK = (160, 131, 7, 64) * 7


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(case, precision):
    op_table.check(case, open_backends("cuda", precision)[0], [BULK, *SHAPES, (1,) * 600])


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("case", paged_table.CASES, ids=lambda case: case.name)
def test_paged_op_matches_the_reference(case, precision):
    (backend,) = open_backends("cuda", precision)
    paged_table.check(case, backend)
    paged_table.check(case, backend, [(150, 140, 130, 120), (1, 0, 0, 0), (1, 1, 0, 0), (2,) * 4])


def test_a_warm_paged_lane_takes_no_more_memory():
    import torch

    (backend,), program = open_backends("cuda", "bf16"), paged_table.CASES[-1].program()
    lanes = [backend.compile_paged(program, paged_table.PAGES)]
    lanes.append(backend.compile_offline(program, lanes[0]))
    for lane in lanes:
        lane.warm()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    for step, _ in paged_table.steps(paged_table.SCRIPT):
        np.testing.assert_array_equal(*(lane.run(step) for lane in lanes))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    for lane in reversed(lanes):
        lane.close()


@pytest.mark.parametrize("rows", [16, 512, 2560])
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_every_linear_candidate_is_right(rows, precision):
    import torch

    from crosslane.backends.cuda.kernels.linear import Operands, candidates
    from crosslane.backends.cuda.layout import DTYPES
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
    assert np.isnan(open_backends("cuda")[0].compile(program).run(ENCODER.batch((9, 20)))).all()


def test_lanes_are_loaded_run_and_closed_side_by_side():
    shapes = [BULK, *SHAPES] * 5
    with ThreadPoolExecutor(4) as threads:
        checks = [
            threads.submit(op_table.check, ENCODER, open_backends("cuda")[0], shapes)
            for _ in range(8)
        ]
    assert [check.exception() for check in checks] == [None] * 8


def test_lanes_never_share_a_stream():
    lanes = [open_backends("cuda")[0].compile(CASES[0].program(), 16) for _ in range(33)]
    assert len({lane.core.stream.cuda_stream for lane in lanes}) == 33


def test_a_lane_survives_an_interrupted_capture(monkeypatch):
    import torch

    from crosslane.backends.cuda.lowering import Lowered

    def interrupt():
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt

    lane, batch = open_backends("cuda")[0].compile(ENCODER.program()), ENCODER.batch(BULK)
    want, launches = lane.run(batch), Lowered.launches
    with monkeypatch.context() as patch:
        patch.setattr(Lowered, "launches", lambda *args: [*launches(*args), interrupt])
        with pytest.raises(KeyboardInterrupt):
            lane.run(ENCODER.batch((9,)))
    torch.cuda.empty_cache()
    np.testing.assert_array_equal(lane.run(batch), want)


def test_closing_gives_the_memory_back():
    import torch

    gc.collect()
    before = torch.cuda.memory_allocated()
    lane = open_backends("cuda")[0].compile(ENCODER.program())
    taken = torch.cuda.memory_allocated() - before
    lane.close()
    assert torch.cuda.memory_allocated() <= before < before + taken


@pytest.mark.parametrize("way", ["mapped", "copied"])
def test_both_ports_carry_their_own_batches(way, monkeypatch):
    from crosslane.backends.cuda import lanes

    known = SimpleNamespace(get=lambda shape: way if shape.startswith("link") else lanes.GRAPH)
    monkeypatch.setattr(lanes, "choices", lambda _: known)
    lane = open_backends("cuda")[0].compile(ENCODER.program())

    def run(lengths):
        rows, timing = lane.run_timed(ENCODER.batch(lengths))
        op_table.assert_rows_match(rows, ENCODER, lengths, "fp16")
        assert timing.called < timing.started < timing.ended < timing.returned

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, [BULK, *SHAPES] * 50))
    assert {port for _, port in lane._runners} == {0, 1}
    lane.close()
