"""What a station takes next: merging, and fair turns."""

import pytest

from crosslane.errors import DeadlineError
from crosslane.scheduling import Station
from tests.scheduling.simulation import (
    LINK,
    MS,
    Speed,
    cpu_speed,
    gpu_speed,
    is_answered,
    make_plan,
)

QUERY, FULL = [16], [128] * 32


def test_a_free_station_does_not_wait_for_company(sim, cpu):
    request = sim.call([cpu], QUERY)
    assert is_answered(request)
    assert sim.latency(request) == pytest.approx(cpu_speed()(16) + LINK)


@pytest.mark.parametrize("limit", [{"max_tokens": 64}, {"max_sequences": 4}], ids=str)
def test_what_arrives_meanwhile_is_merged_in_order_up_to_the_budget(sim, limit):
    plan = make_plan((Station("cpu", 1), cpu_speed()), **limit)
    requests = [sim.submit([plan], QUERY) for _ in range(11)]
    sim.advance(1)
    assert [len(run.pieces) for _, run in sim.runs] == [1, 4, 4, 2]
    assert [piece.request for _, run in sim.runs for piece in run.pieces] == requests
    assert all(map(is_answered, requests))


def test_merged_callers_get_rows_that_do_not_overlap(sim, cpu):
    _, one, other = (sim.submit([cpu], QUERY * 2) for _ in range(3))
    sim.advance(1)
    assert sim.runs_of(one) == sim.runs_of(other)
    one.rows[:] = -1
    assert is_answered(other)


@pytest.mark.parametrize(
    ("ahead", "pause", "starts"),
    [(QUERY, 0, True), (FULL, 0, False), (FULL, 38 * MS, False), (FULL, 40 * MS, True)],
    ids=["a short run", "a long run", "3 ms from its end", "1 ms from its end"],
)
def test_a_second_port_opens_only_within_its_lead(sim, ahead, pause, starts):
    plan = make_plan((Station("cpu", 2, lead=2 * MS), cpu_speed()))
    first = sim.submit([plan], ahead)
    sim.advance(pause)
    query = sim.submit([plan], QUERY)
    assert not first.settled
    assert bool(sim.runs_of(query)) == starts
    assert is_answered(sim.wait(query))


def test_a_lead_keeps_a_second_bulk_run_from_getting_ahead_of_a_query(sim):
    plan = make_plan((Station("cpu", 2, lead=2 * MS), cpu_speed()))
    bulk = sim.submit([plan], FULL * 5)
    sim.advance(7 * MS)
    assert sim.latency(sim.call([plan], QUERY)) < cpu_speed()(4096)
    assert is_answered(sim.wait(bulk))


def test_both_ports_are_kept_full(sim, gpu):
    request = sim.call([gpu], FULL * 10)
    assert sim.runs[0][0] == sim.runs[1][0]
    assert sim.latency(request) == pytest.approx(10 * gpu_speed()(4096) + LINK)


@pytest.mark.parametrize("another_model", [False, True])
def test_a_query_waits_only_for_the_bulk_run_under_way(sim, cpu, another_model):
    plan = make_plan((cpu.stages[0].station, cpu_speed())) if another_model else cpu
    sim.submit([cpu], FULL * 50)
    for _ in range(5):
        sim.advance(7 * MS)
        query = sim.call([plan], QUERY)
        assert sim.latency(query) < cpu_speed()(4096) + cpu_speed()(16) + 3 * LINK
        assert [run.tokens for run in sim.runs_of(query)] == [16]


def test_pitfall_bulk_work_advances_under_a_flood_of_queries(sim, cpu):
    bulk = sim.submit([cpu], FULL * 4)
    for _ in range(1000):  # more than the station could answer alone
        queries = [sim.submit([cpu], [100]) for _ in range(2)]
        sim.advance(MS)
        if bulk.settled:
            break
    assert is_answered(bulk)
    assert not queries[-1].settled


def test_two_models_take_turns(sim, cpu):
    other = make_plan((cpu.stages[0].station, cpu_speed()))
    sim.submit([cpu], FULL * 4)
    sim.call([other], FULL * 4)
    assert [run.plan for _, run in sim.runs] == [cpu, other] * 4


def test_the_stages_of_a_plan_overlap(sim):
    stages = ((Station(name, 1), Speed(10 * MS, 1e-9)) for name in "ab")
    request = sim.call([make_plan(*stages)], FULL * 10)
    assert is_answered(request)
    assert sim.latency(request) == pytest.approx(110 * MS, rel=0.01)


def test_a_fast_first_stage_does_not_pile_up_activations(sim):
    slow = Station("slow", 1)
    plan = make_plan((Station("fast", 1), gpu_speed()), (slow, Speed(1.0, 1e-9)))
    request = sim.submit([plan], FULL * 30)
    sim.advance(0.9)
    assert 0 < len(slow.arrived) < 10
    assert is_answered(sim.wait(request))


def test_late_and_departed_work_is_dropped_from_among_the_rest(sim, cpu):
    sim.submit([cpu], FULL)
    late = sim.submit([cpu], QUERY, deadline=sim.now + MS)
    departed, patient = sim.submit([cpu], QUERY), sim.submit([cpu], QUERY, deadline=sim.now + 1)
    sim.scheduler.withdraw(departed, sim.now)
    assert is_answered(sim.wait(patient))
    assert isinstance(late.error, DeadlineError)
    assert not sim.plans_of(late, departed)
    assert departed not in sim.settled_at
