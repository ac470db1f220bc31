"""Which plan gets a batch."""

import pytest

from crosslane.scheduling import Contention, Station
from crosslane.scheduling.router import finish_time
from tests.scheduling.simulation import (
    MS,
    Simulation,
    Speed,
    cpu_speed,
    gpu_speed,
    is_answered,
    make_batch,
    make_plan,
)

MEDIUM, FULL = [100], [128] * 32  # an idle GPU is the faster for both


def stream(sim, plans, calls, gap=5 * MS):
    """The plan that answers each of a row of queries."""
    chosen = []
    for _ in range(calls):
        (plan,) = sim.plans_of(sim.call(plans, MEDIUM))
        chosen.append(plan)
        sim.advance(gap)
    return chosen


def three_plans():
    cpu, gpu = Station("cpu", 1), Station("gpu", 2)
    return [
        make_plan((cpu, cpu_speed())),
        make_plan((gpu, gpu_speed())),
        make_plan((cpu, Speed(0.05 * MS, 0.001 * MS)), (gpu, Speed(0.1 * MS, 0.002 * MS))),
    ]


@pytest.mark.parametrize(
    ("lengths", "winner"),
    [([4], "cpu"), ([64], "cpu+gpu"), ([128] * 8, "gpu"), (FULL * 6, "gpu")],
    ids=["tiny", "medium", "large", "several runs"],
)
def test_the_router_is_as_fast_as_the_best_fixed_plan(lengths, winner):
    def latency(choose):
        sim = Simulation()
        return sim.latency(sim.call(choose(three_plans()), lengths))

    fixed = {p.name: latency(lambda ps, i=i: [ps[i]]) for i, p in enumerate(three_plans())}
    assert latency(list) == latency(lambda plans: plans[::-1]) == fixed[winner]
    assert fixed[winner] == min(fixed.values())


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("ahead", [0, 5])
@pytest.mark.parametrize("lengths", [FULL, FULL * 7], ids=["one run", "seven"])
def test_the_predicted_finish_is_the_real_one(sim, index, ahead, lengths):
    plan = three_plans()[index]
    for _ in range(ahead):
        sim.submit([plan], FULL)
    predicted = finish_time(plan, make_batch(lengths, iter(range(999))), sim.now) - sim.now
    assert sim.latency(sim.call([plan], lengths)) == pytest.approx(predicted, rel=0.1)


@pytest.mark.parametrize("another_model", [False, True])
def test_the_work_ahead_counts(sim, cpu, gpu, another_model):
    assert sim.plans_of(sim.call([cpu, gpu], MEDIUM)) == {gpu}
    bulk = make_plan((gpu.stages[0].station, gpu_speed())) if another_model else gpu
    sim.submit([bulk], FULL * 3)
    assert sim.plans_of(sim.call([cpu, gpu], MEDIUM)) == {cpu}
    sim.advance(1)
    assert sim.plans_of(sim.call([cpu, gpu], MEDIUM)) == {gpu}


def test_another_models_queue_counts_as_well_as_its_runs(sim, cpu, gpu):
    station = gpu.stages[0].station
    for _ in range(station.ports):
        sim.submit([gpu], [1])
    sim.submit([make_plan((station, Speed(0.5, 1e-9)))], FULL)
    assert sim.plans_of(sim.call([cpu, gpu], [128] * 4)) == {cpu}


def test_a_burst_is_shared_out_though_not_every_query_is_routed(sim):
    plans = [make_plan((Station(name, 1), cpu_speed())) for name in "ab"]
    requests = [sim.submit(plans, [16]) for _ in range(200)]
    sim.advance(1)
    assert all(map(is_answered, requests))
    assert 70 < sum(sim.plans_of(request) == {plans[0]} for request in requests) < 130


def test_bulk_work_spreads_over_two_gpus_by_their_speed(sim):
    fast = make_plan((Station("fast", 2), Speed(0.1 * MS, 0.001 * MS)))
    slow = make_plan((Station("slow", 2), Speed(0.2 * MS, 0.002 * MS)))
    requests = [sim.submit([slow, fast], FULL) for _ in range(60)]
    sim.advance(1)
    assert all(map(is_answered, requests))
    assert (fast.batches, slow.batches) == pytest.approx((40, 20), abs=2)


@pytest.mark.parametrize(("slower", "helps"), [(4, True), (16, False)])
def test_bulk_work_is_kept_off_a_far_slower_plan(sim, gpu, slower, helps):
    slow = make_plan((Station("cpu", 1), Speed(slower * 0.4 * MS, slower * 0.001 * MS)))
    requests = [sim.submit([slow, gpu], FULL) for _ in range(60)]
    sim.advance(1)
    assert all(map(is_answered, requests))
    assert bool(slow.batches) == helps


def test_the_cost_of_waking_counts_only_after_a_pause(sim, cpu):
    sleepy = make_plan((Station("gpu", 2), gpu_speed()), wake=5 * MS)
    assert stream(sim, [cpu, sleepy], 3, gap=1.0) == [cpu] * 3
    assert stream(sim, [cpu, sleepy], 3, gap=0.0) == [cpu, sleepy, sleepy]


def test_a_contended_gpu_is_left_and_probes_alone_bring_it_back(sim, cpu, gpu):
    plans, station = [cpu, gpu], gpu.stages[0].station
    assert set(stream(sim, plans, 20)) == {gpu}
    assert not sim.probe_times()

    sim.hold_up[station] = 2 * MS
    assert set(stream(sim, plans, 400)[10:]) == {cpu}
    assert 0 < len(sim.probe_times()) < 40

    sim.hold_up[station] = 0.0
    chosen = stream(sim, plans, 400)
    assert chosen[0] is cpu
    assert set(chosen[-100:]) == {gpu}
    assert station.contention.delay == 0


def test_bulk_work_stays_on_a_contended_gpu(sim, cpu, gpu):
    sim.hold_up[gpu.stages[0].station] = 2 * MS
    assert stream(sim, [cpu, gpu], 20)[-1] is cpu
    assert sim.plans_of(sim.call([cpu, gpu], FULL)) == {gpu}


@pytest.mark.parametrize("hold_up", [0.0, 2 * MS], ids=["freed", "still contended"])
def test_probes_stop_when_the_calls_do(sim, cpu, gpu, hold_up):
    sim.hold_up[gpu.stages[0].station] = 2 * MS
    stream(sim, [cpu, gpu], 20)
    sim.hold_up[gpu.stages[0].station] = hold_up
    sim.advance(5)
    before = len(sim.runs)
    sim.advance(3600)
    assert len(sim.runs) == before


def test_the_cpu_stands_by_only_while_it_takes_a_contended_gpus_queries(sim, cpu, gpu):
    plans, station = [cpu, gpu], gpu.stages[0].station
    for _ in range(20):  # they are the CPU's in any case
        assert sim.plans_of(sim.call(plans, [4])) == {cpu}
        assert cpu.ready_until < sim.now

    sim.hold_up[station] = 2 * MS
    stream(sim, plans, 20)
    for _ in range(20):
        assert stream(sim, plans, 1) == [cpu]
        assert sim.now < cpu.ready_until < sim.now + 0.1
    assert gpu.ready_until < 0

    sim.hold_up.clear()
    assert stream(sim, plans, 400)[-1] is gpu
    assert cpu.ready_until < sim.now


@pytest.mark.parametrize(("lengths", "gap"), [(MEDIUM, 1.0), ([200], MS)], ids=["rare", "long"])
def test_there_is_no_standing_by_for_what_would_not_repay_it(sim, cpu, gpu, lengths, gap):
    sim.hold_up[gpu.stages[0].station] = 5 * MS
    for _ in range(20):
        request = sim.call([cpu, gpu], lengths)
        sim.advance(gap)
    assert sim.plans_of(request) == {cpu}
    assert cpu.ready_until < 0


def test_a_contended_cpu_does_not_stand_by_for_itself(sim):
    cpu, _, mixed = three_plans()
    sim.hold_up[cpu.stages[0].station] = 2 * MS
    for _ in range(20):
        assert sim.plans_of(sim.call([cpu, mixed], [4])) == {cpu}
    assert cpu.ready_until < 0


def test_one_stray_hold_up_moves_nothing(sim, cpu, gpu):
    sim.hold_up[gpu.stages[0].station] = 50 * MS
    stream(sim, [cpu, gpu], 1)
    sim.hold_up.clear()
    assert set(stream(sim, [cpu, gpu], 10)) == {gpu}


def test_the_hosts_jitter_is_not_contention():
    contention = Contention()
    for _ in range(50):
        contention.observe(0.005 * MS)
    assert (contention.delay, contention.easing) == (0, False)


def test_a_hung_gpu_is_left_until_it_answers(sim, cpu, gpu):
    sim.hung.add(gpu.stages[0].station)
    stuck = sim.submit([cpu, gpu], MEDIUM)
    sim.advance(0.5)
    assert set(stream(sim, [cpu, gpu], 20)) == {cpu}
    assert sim.plans_of(sim.call([cpu, gpu], FULL)) == {cpu}
    sim.hung.clear()
    assert is_answered(sim.wait(stuck))
    assert stream(sim, [cpu, gpu], 100)[-1] is gpu


def test_a_lane_that_slows_down_is_left_and_later_tried_again(sim, cpu, gpu):
    gpu.stages[0].lane.fixed *= 10
    assert set(stream(sim, [cpu, gpu], 40, gap=0.0)[20:]) == {cpu}
    gpu.stages[0].lane.fixed /= 10
    sim.advance(600)
    assert set(stream(sim, [cpu, gpu], 10, gap=0.0)) == {gpu}
