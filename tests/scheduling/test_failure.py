"""A plan that fails gives its work to the others, and is tried again ever less often."""

import numpy as np
import pytest

from crosslane.errors import DeviceError
from crosslane.scheduling import Request, Station
from tests.scheduling.simulation import cpu_speed, gpu_speed, is_answered, make_batch, make_plan

FULL = [128] * 32


@pytest.fixture
def lost(sim, gpu):
    sim.broken.add(gpu.stages[0].station)
    return gpu


def test_running_and_queued_work_moves_and_is_cut_to_the_new_budget(sim, lost):
    small = make_plan((Station("cpu", 1), cpu_speed()), max_tokens=300)
    requests = [sim.submit([lost], FULL * 2, fallbacks=[small]) for _ in range(3)]
    assert all(is_answered(sim.wait(request)) for request in requests)
    assert max(run.tokens for _, run in sim.runs if run.plan is small) <= 300
    assert sum(run.plan is lost and bool(run.pieces) for _, run in sim.runs) == 2  # its ports
    assert (lost.fault, lost.batches) == ("gpu is lost", 0)


@pytest.mark.parametrize("step", [0, 1])
def test_either_stage_of_a_plan_may_fail(sim, cpu, step):
    stages = [(cpu.stages[0].station, gpu_speed())]
    stages.insert(step, (gpu := Station("gpu", 2), gpu_speed()))
    sim.broken.add(gpu)
    mixed = make_plan(*stages)
    assert is_answered(sim.call([mixed], FULL * 9, fallbacks=[cpu]))
    assert (mixed.fault, cpu.fault) == ("gpu is lost", None)


def test_a_fallback_waits_until_no_plan_is_sound(sim, cpu, lost):
    slow = make_plan((Station("slow", 1), cpu_speed()))
    assert sim.plans_of(sim.call([lost, slow], FULL * 4, fallbacks=[cpu])) == {lost, slow}


def test_probes_back_off_to_a_limit_and_bring_the_plan_back(sim, cpu, lost):
    sim.call([cpu, lost], FULL)
    sim.advance(3600)
    assert sim.plans_of(sim.call([cpu, lost], FULL)) == {cpu}
    gaps = np.diff(sim.probe_times())
    assert (np.diff(gaps) > -1e-6).all()
    assert gaps[-1] == pytest.approx(gaps[-2])
    assert gaps[-1] > 2 * gaps[0]

    sim.broken.clear()
    sim.advance(gaps[-1])
    assert lost.fault is None
    assert sim.plans_of(sim.call([cpu, lost], FULL)) == {lost}

    sim.broken.add(lost.stages[0].station)  # and the next fault starts afresh
    sim.call([cpu, lost], FULL)
    sim.broken.clear()
    sim.advance(gaps[0])
    assert lost.fault is None


def test_with_nowhere_to_go_a_request_gets_the_devices_error(sim, cpu, lost):
    sim.broken.add(cpu.stages[0].station)
    request = sim.call([lost], FULL, fallbacks=[cpu])
    assert isinstance(request.error, DeviceError)
    assert "is lost" in str(request.error)
    assert len(sim.runs_of(request)) == 2


def test_an_only_plan_is_tried_without_waiting_for_a_probe(sim, lost):
    assert sim.call([lost], FULL).error is not None
    sim.broken.clear()
    assert is_answered(sim.call([lost], FULL))
    assert not sim.probe_times()


def test_another_kind_of_error_fails_its_run_but_not_the_plan(sim, cpu, gpu):
    request, error = Request(make_batch([5], iter([1])), [gpu], [cpu]), MemoryError()
    sim.scheduler.submit(request, sim.now)
    sim.scheduler.fail(sim.scheduler.take(gpu.stages[0].station, sim.now), error, sim.now)
    assert (request.error, gpu.fault) == (error, None)


def test_a_probe_that_fails_in_another_way_is_not_the_last(sim, cpu, lost):
    sim.call([lost], [5], fallbacks=[cpu])
    sim.now = sim.scheduler.next_probe(station := lost.stages[0].station)
    sim.scheduler.fail(sim.scheduler.take(station, sim.now), MemoryError(), sim.now)
    sim.broken.clear()
    sim.advance(600)
    assert lost.fault is None


def test_a_retired_plan_is_not_probed(sim, cpu, lost):
    sim.call([lost], [5], fallbacks=[cpu])
    sim.scheduler.retire(lost)
    sim.advance(600)
    assert not sim.probe_times()
