"""The GPU memory budget: its arithmetic on host memory, and its effect on a real GPU."""

import gc
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.backends import open_backends
from crosslane.backends.cuda.memory import Budget, aligned, budget_of
from crosslane.errors import DeviceError
from tests.backends import op_table

HOST = torch.device("cpu")
ENCODER = op_table.CASES[-2]
MIB = 2**20


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30_000) | st.integers(-9, -1), max_size=40))
def test_blocks_never_overlap_or_pass_the_limit(steps):
    budget, held = Budget(HOST, 65536), []
    for step in steps:
        if step < 0:
            del held[step:]
        elif budget.has_room(size := aligned(step)):
            block = budget.block(size)
            held.append((block, block.take(size, torch.uint8)))
            assert not held[-1][1].any()
            held[-1][1].fill_(1)
            del block
        else:
            with pytest.raises(DeviceError, match="raise gpu_memory"):
                budget.block(size)
        spans = sorted((m.storage_offset(), m.storage_offset() + len(m)) for _, m in held)
        assert all(a[1] <= b[0] for a, b in pairwise([*spans, (65536, 65536)]))
    held.clear()
    assert budget.has_room(65536)


def test_a_budget_changes_only_while_it_is_unused():
    block = budget_of(HOST, MIB).block(1024)
    assert not budget_of(HOST, MIB).has_room(MIB)
    with pytest.raises(DeviceError, match="close them first"):
        budget_of(HOST, 2 * MIB)
    del block
    assert budget_of(HOST, 2 * MIB).has_room(2 * MIB)


@pytest.mark.gpu
def test_models_share_one_budget_that_is_taken_at_load():
    gc.collect()
    (backend,) = open_backends("cuda", gpu_memory=96 * MIB)
    before, program, models = torch.cuda.memory_allocated(), ENCODER.program(), []

    def load():
        models.append(lanes := [backend.compile(program)])
        lanes.append(backend.compile_offline(program, lanes[0]))

    def close(lanes):
        for lane in reversed(lanes):
            lane.close()

    try:
        load()
        assert torch.cuda.memory_allocated() == before + 96 * MIB
        with pytest.raises(DeviceError, match="budget of 96 MiB"):  # noqa: PT012
            for _ in range(99):
                load()
        assert torch.cuda.memory_allocated() == before + 96 * MIB
        assert models[0][0].max_tokens == 32768 > models[-1][0].max_tokens

        results = [lane.run(ENCODER.batch((100, 9))) for lanes in models for lane in lanes]
        op_table.assert_rows_match(results[0], ENCODER, (100, 9), "fp16")
        np.testing.assert_array_equal(results, [results[0]] * len(results))
        close(models.pop(0))
        load()
        assert models[-1][0].max_tokens == 32768
        held = torch.cuda.memory_allocated()  # with cuBLAS's workspaces, which outlive a lane
    finally:
        for lanes in models:
            close(lanes)
    assert torch.cuda.memory_allocated() <= held - 96 * MIB


@pytest.mark.gpu
def test_a_warm_lane_takes_no_more_memory():
    lane = open_backends("cuda")[0].compile(ENCODER.program(), 4096)
    lane.warm()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    for count in (1, 3, 9, 40):
        lane.run(ENCODER.batch((100,) * count))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    lane.close()
