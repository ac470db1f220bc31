"""A lane that fails costs no call its answer, while there is a CPU."""

import numpy as np
import pytest

from crosslane.errors import DeviceError
from tests.engine.watching import BOTH, BULK, PATIENCE, QUERIES, assert_close, until, until_queued


@pytest.mark.parametrize("plan", ["gpu", "cpu+gpu", "gpu+cpu"])
def test_work_moves_to_the_cpu_until_the_lane_is_back(deploy, lanes, busy, spawn, caplog, plan):
    model = deploy(device=BOTH, plan=plan)
    wanted = deploy().embed([*QUERIES[:5], *BULK])
    with busy(model):
        calls = [spawn(model.embed, [text]) for text in QUERIES[:5]]
        until_queued(model, 5)
        calls.append(spawn(model.embed, BULK))
        lanes.broken.add("gpu")
    assert_close(np.concatenate([call.result(PATIENCE) for call in calls]), wanted)
    status = model.status()
    assert status.degraded
    assert [lane.problem for lane in status.lanes] == ["the gpu fell off the bus", None]
    assert [name for name, count in status.batches.items() if count] == ["cpu"]

    lanes.broken.clear()
    until(lambda: any(line.endswith("works again") for line in caplog.messages))
    assert caplog.text.count("is out of use") == 1
    assert not model.status().degraded
    assert_close(model.embed(QUERIES[:1]), wanted[:1])
    after = model.status().batches
    assert (after["cpu"], sum(after.values())) == (status.batches["cpu"], after["cpu"] + 1)


def test_a_lone_caller_that_ran_the_batch_itself_is_still_answered(deploy, lanes, spawn):
    model = deploy(device=BOTH, plan="gpu")
    wanted = model.embed(QUERIES[:1])
    lanes.broken.add("gpu")
    assert_close(spawn(model.embed, QUERIES[:1]).result(PATIENCE), wanted)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_routed_model_survives_the_loss_of_either_device(deploy, lanes, spawn, device):
    model = deploy(device=BOTH)
    wanted = model.embed(BULK)
    lanes.broken.add(device)
    assert_close(spawn(model.embed, BULK).result(PATIENCE), wanted)


@pytest.mark.parametrize("texts", [QUERIES[:1], BULK], ids=["query", "bulk"])
def test_with_no_cpu_the_error_is_the_devices(deploy, lanes, texts):
    model = deploy(device="reference")
    lanes.broken.add("gpu")
    for _ in range(2):
        with pytest.raises(DeviceError, match="the gpu fell off the bus"):
            model.embed(texts, timeout=PATIENCE)
    assert (model.status().degraded, model.status().queued_tokens) == (True, 0)
    lanes.broken.clear()
    assert len(model.embed(QUERIES[:1], timeout=PATIENCE)) == 1
    until(lambda: not model.status().degraded)


def test_another_kind_of_error_reaches_the_caller_and_degrades_nothing(deploy, lanes):
    def run_out(*_):
        raise MemoryError

    model = deploy(device=BOTH, plan="gpu")
    lanes.before = run_out
    with pytest.raises(MemoryError):
        model.embed(BULK, timeout=PATIENCE)
    lanes.before = lambda *_: None
    assert len(model.embed(["a"], timeout=PATIENCE)) == 1
    assert not model.status().degraded
    assert not lanes.ran["cpu"]
