"""The router counts what a batch would cost offline work."""

import pytest

from crosslane.scheduling import Request, Scheduler, Station
from tests.scheduling.simulation import MS, Simulation, Speed, make_batch, make_plan


@pytest.mark.parametrize(
    ("cpu_ms", "offline", "expected"),
    [(0.3, False, "gpu"), (0.3, True, "cpu"), (3.0, True, "gpu")],
)
def test_a_query_goes_to_the_cpu_if_that_is_as_good_as_preempting(cpu_ms, offline, expected):
    gpu = make_plan((Station("gpu", 2, would_suspend=lambda: offline), Speed(0.2 * MS, 1e-9)))
    cpu = make_plan((Station("cpu", 2), Speed(cpu_ms * MS, 1e-9)))
    simulation = Simulation()
    requests = []
    for _ in range(5):
        requests.append(simulation.call([gpu, cpu], [16]))
        simulation.advance(5 * MS)
    assert {plan.name for plan in simulation.plans_of(*requests)} == {expected}
    assert (cpu.ready_until > simulation.now) == (expected == "cpu")
    simulation.advance(1)
    assert not simulation.probe_times()  # they would suspend it for nothing


def test_a_query_does_not_wait_out_offline_works_turn_if_it_can_help_it():
    station = Station("gpu", 2, would_suspend=lambda: True, turn_left=lambda: 50 * MS)
    gpu = make_plan((station, Speed(0.2 * MS, 1e-9)))
    cpu = make_plan((Station("cpu", 2), Speed(3 * MS, 1e-9)))
    simulation, scheduler = Simulation(), Scheduler()
    assert simulation.plans_of(simulation.call([gpu, cpu], [16])) == {cpu}
    scheduler.submit(request := Request(make_batch([4], iter([1])), [gpu]), 0.0)
    assert scheduler.take_own(request, 0.0, within=MS) is None  # on an event loop


@pytest.mark.parametrize("within", [None, 1.0])
def test_no_caller_hosts_a_run_that_may_be_suspended(within):
    station, scheduler = Station("gpu offline", 2, hosts=False), Scheduler()
    request = Request(make_batch([4], iter([1])), [make_plan((station, Speed(MS, 1e-9)))])
    scheduler.submit(request, 0.0)
    assert scheduler.take_own(request, 0.0, within) is None
    assert scheduler.take(station, 0.0).pieces[0].request is request
