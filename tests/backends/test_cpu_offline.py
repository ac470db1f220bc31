"""The cpu's offline lane: it stops for online work, loses nothing by it, and shares its weights."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from crosslane.backends.cpu import _native
from crosslane.backends.cpu.backend import CpuBackend
from crosslane.errors import CrosslaneError
from crosslane.preemption._gate import Gate
from crosslane.program import Activation, Batch, Builder, Pooling
from tests.backends import op_table
from tests.backends.op_table import CASES, SHAPES, Case, normal
from tests.backends.test_cpu_threads import in_a_fork, status, thread_ids, wait_until_asleep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and thread policies")

ENCODER = CASES[-1]
BATCH = ENCODER.batch((70, 1, 33, 64, 2))
LEASE = 0.1
PATIENCE = 120  # offline threads get next to nothing of a busy machine


def open_lanes(program=None, precision="fp32", threads=2, **options):
    """With a gate of their own, so that no other test's work shows in its counters."""
    program = program or ENCODER.program()
    backend = CpuBackend(precision, threads, **options)
    backend.gate = Gate("")
    online = backend.compile(program)
    return online, backend.compile_offline(program, online), backend.gate


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        yield


@contextmanager
def repeating(work, callers=1):
    stop = Event()

    def repeat():
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(callers) as pool:
        loops = [pool.submit(repeat) for _ in range(callers)]
        try:
            yield
        finally:
            stop.set()
        for loop in loops:
            loop.result()


def flickering(gate):
    def flicker():
        gate.holding(lambda: time.sleep(0.0003))
        time.sleep(0.0001)

    return repeating(flicker)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("kernels", _native.usable_kernels(), ids=lambda kernels: kernels.name)
def test_suspensions_change_no_bit_of_the_result(kernels, precision):
    online, offline, gate = open_lanes(precision=precision, kernels=kernels)
    want = online.run(BATCH)
    with flickering(gate):
        for _ in until(lambda: len(gate.yields()) >= 20):
            assert offline.run(BATCH).tobytes() == want.tobytes()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_op_gives_what_it_gives_online(case):
    online, offline, _ = open_lanes(case.program(), threads=3)
    for batch in map(case.batch, SHAPES):
        assert offline.run(batch).tobytes() == online.run(batch).tobytes()


def two_linears(builder, rng, x):
    return op_table.linear(builder, rng, op_table.linear(builder, rng, x, 2048), 1024)


def one_head(builder, _rng, x):
    return builder.attention(x, 1, 0.1, None)


@pytest.mark.parametrize(("write", "length"), [(two_linears, 256), (one_head, 2048)])
def test_work_stops_inside_a_step(write, length):
    builder, rng = Builder(length), np.random.default_rng(0)
    x = builder.embed(normal(rng, 1, 96), normal(rng, length, 96), normal(rng, 1, 96))
    builder.pool(write(builder, rng, x), Pooling.FIRST)
    _, offline, gate = open_lanes(builder.build(), threads=1)

    def stops_in_a_batch():
        before = len(gate.yields())
        offline.run(Batch.of([[0] * length]))
        return len(gate.yields()) - before

    with flickering(gate):
        assert any(stops_in_a_batch() >= 10 for _ in range(100))


def test_nothing_is_done_while_the_gate_is_up_and_the_rest_is_done_after():
    online, offline, gate = open_lanes()
    want = online.run(BATCH)
    with ThreadPoolExecutor(1) as caller:
        for _ in range(3):
            ticket = gate.page.raise_(raised := time.monotonic())
            running = caller.submit(offline.run_timed, BATCH)
            time.sleep(LEASE / 2)
            gate.page.lower(ticket, lowered := time.monotonic(), 0)
            got, timing = running.result(PATIENCE)
            assert timing.ended >= min(lowered, raised + LEASE)
            assert got.tobytes() == want.tobytes()


def test_a_holder_that_never_lets_go_does_not_stop_it():
    _, offline, gate = open_lanes()
    gate.page.raise_(time.monotonic())
    offline.run(BATCH)
    assert gate.page.word == 0


def test_a_query_raises_the_gate_only_when_there_is_offline_work():
    online, _, gate = open_lanes()
    online.run(BATCH)
    assert gate.suspensions == 0
    gate.page.want(time.monotonic() + 4)
    online.run(BATCH)
    assert (gate.suspensions, gate.page.word) == (1, 0)


def test_a_query_starts_after_the_turn_that_offline_work_is_owed():
    online, _, gate = open_lanes()
    now = time.monotonic()
    gate.page.want(now + 4)
    gate.page.lower(gate.page.raise_(now - 0.05), now, 0.5)
    assert online.run_timed(BATCH)[1].started >= now + 0.049


def test_it_advances_under_continuous_online_load():
    online, offline, gate = open_lanes()
    gate.floor, want = 0.3, online.run(BATCH)

    def query():
        assert online.run(BATCH).tobytes() == want.tobytes()

    with ThreadPoolExecutor(1) as caller, repeating(query, callers=3):
        for _ in until(lambda: gate.suspensions >= 20):
            assert caller.submit(offline.run, BATCH).result(PATIENCE).tobytes() == want.tobytes()


def test_callers_share_lanes_and_a_pool():
    pairs = [open_lanes(precision=precision, threads=3)[:2] for precision in ("fp32", "int8")]
    batches = [ENCODER.batch(lengths) for lengths in SHAPES]
    work = [(offline, batch, online.run(batch)) for online, offline in pairs for batch in batches]
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda job: (job[0].run(job[1]) == job[2]).all(), work * 3))


def test_idle_class_threads_start_on_first_use_and_end_with_the_last_lane():
    before, cpus = thread_ids(), os.sched_getaffinity(0)
    pairs = [open_lanes(threads=11) for _ in range(2)]
    assert thread_ids() <= before
    for _, offline, _ in pairs:
        offline.run(BATCH)
    workers = {one for one in thread_ids() - before if os.sched_getscheduler(one) == os.SCHED_IDLE}
    assert len(workers) == 11
    assert os.sched_getscheduler(0) != os.SCHED_IDLE
    wait_until_asleep(workers)
    assert all(os.sched_getaffinity(worker) == cpus for worker in workers)
    for _, offline, _ in pairs:
        offline.close()
    for _ in until(lambda: not workers & thread_ids()):
        time.sleep(0.01)


def test_each_thread_waits_at_the_gate_on_its_own_cpu_and_is_free_again_after():
    before, pair = thread_ids(), tuple(sorted(os.sched_getaffinity(0))[:2])
    _, offline, gate = open_lanes(threads=len(pair), cpus=pair)
    offline.run(BATCH)
    workers = [n for n in thread_ids() - before if os.sched_getscheduler(n) == os.SCHED_IDLE]

    def places():
        return sorted(sorted(os.sched_getaffinity(worker)) for worker in workers)

    with repeating(lambda: offline.run(BATCH)):
        for _ in until(lambda: places() == [[cpu] for cpu in pair]):
            gate.page.raise_(time.monotonic())
            time.sleep(LEASE / 10)
    assert places() == [[*pair]] * len(pair)


def test_threads_stay_within_the_back_ends_cpus():
    before, cpu = thread_ids(), max(os.sched_getaffinity(0))
    _, offline, _ = open_lanes(threads=1, cpus=(cpu,))
    offline.run(BATCH)
    (worker,) = (n for n in thread_ids() - before if os.sched_getscheduler(n) == os.SCHED_IDLE)
    assert os.sched_getaffinity(worker) == {cpu}


def test_a_team_does_not_stand_by_on_cores_that_offline_work_wants():
    before = thread_ids()
    online, _, gate = open_lanes(threads=9)
    online.stand_by(PATIENCE)
    online.run(ENCODER.batch((64,) * 9))
    team = thread_ids() - before
    assert ["R"] in [status(worker, "State") for worker in team]
    gate.watching(lambda: wait_until_asleep(team))
    online.stand_by(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_suspended_batch_runs_its_own():
    online, offline, gate = open_lanes()
    want = online.run(BATCH)
    offline.run(BATCH)
    with repeating(lambda: offline.run(BATCH)):
        gate.page.raise_(time.monotonic())
        time.sleep(LEASE / 10)
        got = in_a_fork(lambda: (offline.run(BATCH), online.run(BATCH), offline.close()))
    assert got[0].tobytes() == got[1].tobytes() == want.tobytes()


@pytest.mark.parametrize("first", [0, 1], ids=["online", "offline"])
def test_either_lane_outlives_the_other(first):
    lanes = open_lanes()[:2]
    want = lanes[0].run(BATCH)
    lanes[first].close()
    assert lanes[1 - first].run(BATCH).tobytes() == want.tobytes()
    with pytest.raises(CrosslaneError, match="closed"):
        lanes[first].run(BATCH)


def test_a_closed_lane_has_no_weights_to_share():
    online, _, _ = open_lanes()
    online.close()
    with pytest.raises(CrosslaneError, match="closed"):
        CpuBackend("fp32", 2).compile_offline(ENCODER.program(), online)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_there_is_one_copy_of_the_weights_until_both_lanes_are_closed():
    case = Case("wide", lambda b, rng: op_table.linear_case(4096, 4096, Activation.NONE, b, rng))
    program, backend, weights = case.program(), CpuBackend("fp32", 1), 4 * 4096 * 4096
    online = backend.compile(program)
    loaded = resident_bytes()
    offline = backend.compile_offline(program, online)
    offline.run(case.batch((1,)))
    assert resident_bytes() < loaded + weights / 2
    online.close()
    offline.close()
    assert resident_bytes() < loaded - weights / 2
