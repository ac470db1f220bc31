"""Runs that a caller does itself, and what becomes of them if it is interrupted."""

from itertools import count

import pytest

from crosslane.program import Timing
from crosslane.scheduling import Request, Scheduler, Station
from tests.scheduling.simulation import (
    MS,
    cpu_speed,
    gpu_speed,
    is_answered,
    make_batch,
    make_plan,
    output_of,
)

NOW = 100.0


@pytest.fixture
def scheduler():
    return Scheduler()


@pytest.fixture
def submit(scheduler):
    names = count()

    def submit(plan, tokens=16, **options):
        request = Request(make_batch([tokens], names), [plan], **options)
        scheduler.submit(request, NOW)
        return request

    return submit


@pytest.fixture
def mixed():
    return make_plan((Station("cpu", 1), cpu_speed()), (Station("gpu", 1), gpu_speed()))


def finish(scheduler, run):
    scheduler.finish(run, Timing(NOW, NOW, NOW, NOW + MS, NOW + MS), output_of(run))


def requests_in(run):
    return [piece.request for piece in run.pieces]


def test_a_caller_runs_its_own_request_only_when_it_is_alone(scheduler, submit, cpu):
    first = submit(cpu)
    assert requests_in(scheduler.take_own(first, NOW)) == [first]
    second = submit(cpu)
    assert scheduler.take_own(second, NOW) is None  # the port is taken
    scheduler.withdraw(first, NOW)
    third = submit(cpu)
    assert scheduler.take_own(third, NOW) is None  # another was there first
    assert requests_in(scheduler.take(cpu.stages[0].station, NOW)) == [second, third]


@pytest.mark.parametrize(("callers", "is_brief"), [(1, True), (5, True), (6, False)])
def test_it_may_have_company_if_the_whole_run_is_brief(scheduler, submit, cpu, callers, is_brief):
    requests = [submit(cpu) for _ in range(callers)]  # five take 0.92 ms, and six 1.08
    run = scheduler.take_own(requests[-1], NOW, within=MS)
    assert (run is not None) == is_brief
    finish(scheduler, run or scheduler.take(cpu.stages[0].station, NOW))
    assert all(map(is_answered, requests))


def test_a_run_is_not_brief_if_anyone_in_it_has_a_deadline(scheduler, submit, cpu):
    submit(cpu, deadline=NOW + 60)
    assert scheduler.take_own(submit(cpu), NOW, within=1.0) is None


@pytest.mark.parametrize("limit", [{"max_tokens": 2}, {"max_sequences": 2}], ids=str)
def test_two_runs_are_not_brief(scheduler, submit, limit):
    plan = make_plan((Station("cpu", 1), cpu_speed()), **limit)
    *_, last = (submit(plan, tokens=1) for _ in range(3))
    assert scheduler.take_own(last, NOW, within=1.0) is None


def test_two_stages_are_not_brief(scheduler, submit, mixed):
    assert scheduler.take_own(submit(mixed), NOW, within=1.0) is None


def test_nothing_is_brief_behind_a_run_that_may_be_late(scheduler, submit, gpu):
    assert scheduler.take_own(submit(gpu, tokens=2000), NOW)
    assert scheduler.take_own(submit(gpu), NOW, within=1.0) is None


def test_the_wait_for_another_process_counts(scheduler, submit, gpu):
    for _ in range(8):
        gpu.stages[0].station.contention.observe(2 * MS)
    request = submit(gpu)
    assert scheduler.take_own(request, NOW, within=MS) is None
    assert scheduler.take_own(request, NOW, within=5 * MS) is not None


@pytest.mark.parametrize("leaves", [False, True], ids=["abandon", "withdraw"])
def test_an_interrupted_hosts_company_is_queued_again(scheduler, submit, cpu, leaves):
    station = cpu.stages[0].station
    *others, host = (submit(cpu) for _ in range(3))
    assert requests_in(scheduler.take_own(host, NOW, within=MS)) == [*others, host]
    scheduler.stirred.clear()
    (scheduler.withdraw if leaves else scheduler.abandon)(host, NOW)
    assert station in scheduler.stirred
    finish(scheduler, scheduler.take(station, NOW))
    assert scheduler.settled == (others if leaves else [*others, host])
    assert all(map(is_answered, scheduler.settled))


def test_a_guest_that_leaves_does_not_disturb_the_run(scheduler, submit, cpu):
    guest, host = submit(cpu), submit(cpu)
    run = scheduler.take_own(host, NOW, within=MS)
    scheduler.withdraw(guest, NOW)
    finish(scheduler, run)
    assert scheduler.settled == [host]
    assert is_answered(host)


@pytest.mark.parametrize("is_free", [True, False])
def test_a_host_does_the_next_stage_only_if_it_can_start(scheduler, submit, mixed, is_free):
    later = mixed.stages[1].station
    if not is_free:
        ahead = scheduler.take_own(submit(make_plan((later, gpu_speed()))), NOW)
    finish(scheduler, run := scheduler.take_own(host := submit(mixed), NOW))
    assert scheduler.take_on(run, NOW) == is_free
    if not is_free:
        finish(scheduler, ahead)
        assert scheduler.take(later, NOW) is run
        scheduler.abandon(host, NOW)  # the run is no longer its to give up
    finish(scheduler, run)
    assert is_answered(host)
