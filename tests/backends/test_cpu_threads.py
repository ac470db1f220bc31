"""The thread pool: how many threads, where they run, and what they do between batches."""

import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.backends.cpu import topology
from crosslane.backends.cpu.backend import CpuBackend
from tests.backends.op_table import CASES, SHAPES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and affinity masks")

ENCODER = CASES[-2]


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/host", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
@pytest.mark.usefixtures("eight_cpus")
def test_threads_stay_within_the_cgroup(tmp_path, membership, files, threads):
    tree(tmp_path / "sys/fs/cgroup", files)
    assert topology.default_threads(tree(tmp_path, {"proc/self/cgroup": membership})) == threads


@pytest.mark.usefixtures("eight_cpus")
def test_topology_is_read_for_the_allowed_cpus(tmp_path):
    system = "sys/devices/system"
    siblings = {
        f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}"
        for cpu in range(8)
    }
    nodes = {f"{system}/node/node0/cpulist": "8-15", f"{system}/node/node1/cpulist": "0-7,16"}
    memory = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "1048576"}
    root = tree(tmp_path, siblings | nodes | memory)
    assert topology.allowed_cpus(root) == [0, 2, 4, 6, 1, 3, 5, 7]
    assert topology.numa_nodes(root) == (1,)
    assert topology.memory_bytes(root) == 1048576


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 9))))
def test_cpu_lists_are_parsed(spans):
    text = ",".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    assert topology.parse_cpu_list(text) == {f + i for f, more in spans for i in range(more + 1)}


def thread_ids():
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


def status(thread, *fields):
    lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
    return [line.split()[1] for line in lines if line.split(":")[0] in fields]


def wait_until_asleep(workers):
    """Fail unless the threads come to sleep, with no wake-up between two looks."""

    def snapshot():
        time.sleep(0.05)
        return [status(worker, "State", "voluntary_ctxt_switches") for worker in workers]

    assert any(
        (first := snapshot()) == snapshot() and all(state == "S" for state, _ in first)
        for _ in range(200)
    )


def test_idle_threads_sleep_and_never_wake():
    before = thread_ids()
    lane = CpuBackend("fp32", 7).compile(ENCODER.program())
    lane.run(ENCODER.batch(SHAPES[0]))
    workers = thread_ids() - before
    assert len(workers) == 6
    wait_until_asleep(workers)


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(function()), daemon=True)
    child.start()
    return results.get(timeout=60)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("confined", [False, True])
def test_threads_are_pinned_within_the_affinity_mask(confined):
    cpus = os.sched_getaffinity(0)
    mask = {max(cpus)} if confined else cpus
    lane = CpuBackend("fp32", len(cpus)).compile(ENCODER.program())

    def run():
        os.sched_setaffinity(0, mask)
        lane.run(ENCODER.batch((64,) * len(cpus)))
        workers = thread_ids() - {os.getpid()}
        wait_until_asleep(workers)
        return topology.default_threads(), [os.sched_getaffinity(worker) for worker in workers]

    threads, masks = in_a_fork(run)
    assert threads <= len(mask)
    assert len(masks) == len(cpus) - 1
    assert all(len(each) == 1 and each <= mask for each in masks)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    lane, batch = CpuBackend("fp32", 3).compile(ENCODER.program()), ENCODER.batch(SHAPES[0])
    want = lane.run(batch)
    got, threads = in_a_fork(lambda: (lane.run(batch), len(thread_ids())))
    np.testing.assert_array_equal(got, want)
    assert threads == 3


def test_callers_share_lanes_and_a_pool():
    lanes = [CpuBackend(precision, 6).compile(ENCODER.program()) for precision in ("fp32", "int8")]
    work = [(lane, ENCODER.batch(lengths)) for lane in lanes for lengths in SHAPES]
    want = [lane.run(batch) for lane, batch in work]
    with ThreadPoolExecutor(4) as callers:
        got = list(callers.map(lambda job: job[0].run(job[1]), work * 20))
    for result, expected in zip(got, want * 20, strict=True):
        np.testing.assert_array_equal(result, expected)


def test_a_spare_thread_takes_the_callers_seat_and_then_sleeps(monkeypatch):
    cpus = (topology.allowed_cpus() * 16)[:16]
    monkeypatch.setattr(topology, "allowed_cpus", lambda *_: cpus)  # so that the pool is pinned
    before, batch = thread_ids(), ENCODER.batch((16,))
    lane = CpuBackend("fp32", 16).compile(ENCODER.program())
    want, team = lane.run(batch), thread_ids() - before
    for got in [lane.run(batch) for _ in range(200)]:
        np.testing.assert_array_equal(got, want)
    assert len(thread_ids() - before) > len(team)
    wait_until_asleep(thread_ids() - before)


def test_the_callers_floating_point_mode_is_left_alone():
    CpuBackend("fp32", 1).compile(ENCODER.program()).run(ENCODER.batch((4,)))
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.uint32) != 0


EXIT_DURING_A_CALL = """
import sys, threading, crosslane
model, started = crosslane.load(sys.argv[1], "cpu"), threading.Event()
def serve():
    while True:
        model.embed(["a cat", "a dog"])
        started.set()
threading.Thread(target=serve, daemon=True).start()
started.wait()
"""


def test_the_process_exits_cleanly_while_a_daemon_thread_is_in_a_call(tiny):
    subprocess.run([sys.executable, "-c", EXIT_DURING_A_CALL, tiny()], check=True)
