"""The real gate: its file, its holders in other processes, its watchdog and its counters."""

import math
import os
import random
import signal
import stat
import struct
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread

import pytest

from crosslane.preemption._gate import PAGE_BYTES, Gate, gate_path

LEASE = 0.1
PATIENCE = 30


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def gate(path):
    return Gate(str(path))


def in_background(work):
    """On a daemon thread, so that a hang fails the test and the run still ends."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def wait_at(gate):
    in_background(lambda: gate.watching(gate.pass_)).result(PATIENCE)


def wanted(gate):
    """Holders raise it, but no watchdog runs that would lower it for them."""
    gate.page.want(time.monotonic() + 4)
    return gate


@contextmanager
def process(code, path):
    """It runs until it prints a line."""
    start = "import sys, time\nfrom crosslane.preemption._gate import Gate\n"
    command = [sys.executable, "-uc", f"{start}gate = Gate(sys.argv[1])\n{code}", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


def test_the_file_is_its_users_alone(path):
    umask = os.umask(0)
    try:
        Gate(str(path))
    finally:
        os.umask(umask)
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_size) == (0o600, PAGE_BYTES)


def test_each_user_and_gpu_has_a_name_of_its_own():
    assert gate_path(bytes(range(16))).endswith(f"-{os.geteuid()}-{bytes(range(16)).hex()}")
    with pytest.raises(ValueError, match="16 bytes"):
        gate_path(b"short")


@pytest.mark.parametrize("mode", [0o640, 0o620, 0o604, 0o602, 0o666], ids=oct)
def test_a_file_that_others_can_open_is_refused(path, mode):
    path.touch()
    path.chmod(mode)
    with pytest.raises(RuntimeError, match="only this user"):
        Gate(str(path))
    assert path.stat().st_size == 0


@pytest.mark.parametrize("dangling", [False, True])
def test_a_symlink_is_refused(path, dangling):
    target = path.with_name("target")
    if not dangling:
        target.touch(0o600)
    path.symlink_to(target)
    with pytest.raises(RuntimeError, match="cannot open the gate"):
        Gate(str(path))
    assert not target.exists() if dangling else target.stat().st_size == 0


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_plain_file_will_do(path, make):
    make(path, 0o700)
    with pytest.raises(RuntimeError, match="cannot open the gate"):
        Gate(str(path))


def test_gates_on_one_file_are_one_gate(gate, path):
    other = wanted(Gate(str(path)))
    assert gate.would_suspend()
    assert gate.holding(lambda: Gate(str(path)).page.word) == 1
    assert gate.holding(lambda: (other.holding(lambda: gate.page.word), other.page.word)) == (3, 1)
    assert other.page.word == 0


def test_gates_with_no_file_are_apart():
    one, other = wanted(Gate("")), Gate("")
    assert one.holding(lambda: (one.page.word, other.page.word)) == (1, 0)


def test_a_gate_is_served_while_another_serves_it(gate, path):
    gate.serve()
    assert not gate.is_served()
    server = Gate(str(path))
    assert not gate.is_served()
    server.serve()
    assert gate.is_served()
    del server
    assert not gate.is_served()


def test_a_killed_server_no_longer_serves(gate, path):
    with process("gate.serve(); print(); input()", path):
        assert gate.is_served()
    assert not gate.is_served()


HOLD = "gate.page.want(time.monotonic() + 4); gate.holding(lambda: (print(), input()))"


def test_a_killed_holder_is_expired(gate, path):
    with process(HOLD, path) as holder:
        holder.kill()
    assert gate.page.word
    wait_at(gate)
    assert gate.page.word == 0


def test_a_stopped_holder_is_expired_and_cannot_lower_the_next_ones_hold(gate, path):
    with process(HOLD, path) as holder:
        holder.send_signal(signal.SIGSTOP)
        assert gate.page.word
        wait_at(gate)
        gate.page.raise_(raised := time.monotonic() + 0.9 * LEASE)  # as late as is trusted
        holder.send_signal(signal.SIGCONT)
        holder.communicate(b"\n", PATIENCE)
    assert holder.returncode == 0
    assert gate.page.word or time.monotonic() >= raised + LEASE


def test_a_killed_watcher_is_soon_no_reason_to_raise_it(gate, path):
    began = time.monotonic()
    with process("gate.watching(lambda: (print(), input()))", path):
        while not gate.would_suspend():
            assert time.monotonic() < began + PATIENCE
    assert not gate.page.is_wanted(time.monotonic() + 1)


FORK = """
import os, threading
watching = threading.Event()
threading.Thread(target=gate.watching, args=[lambda: (watching.set(), time.sleep(99))]).start()
watching.wait()
if os.fork():
    os._exit(0)
gate.watching(int)
print()
sys.stdin.read()
"""


def test_a_forked_child_does_not_keep_up_its_parents_watch(gate, path):
    began = time.monotonic()
    with process(FORK, path):
        time.sleep(0.3)
        while gate.would_suspend():
            assert time.monotonic() < began + PATIENCE


def test_offline_work_waits_for_a_live_holder(gate):
    def hold():
        passed = in_background(lambda: gate.watching(lambda: (gate.pass_(), time.monotonic())[1]))
        time.sleep(LEASE / 2)
        return passed, time.monotonic()

    raised = time.monotonic()
    passed, lowered = wanted(gate).holding(hold)
    assert passed.result(PATIENCE) >= min(lowered, raised + LEASE)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_lowers_it(gate, error):
    def fail():
        assert gate.page.word
        raise error

    with pytest.raises(error):
        wanted(gate).holding(fail)
    assert gate.page.word == 0


def test_it_stays_down_with_no_offline_work(gate):
    assert not gate.would_suspend()
    assert gate.holding(lambda: gate.page.word) == 0
    assert gate.suspensions == 0


def test_a_floor_of_one_never_raises_it(gate):
    wanted(gate).floor = 1
    assert not gate.would_suspend()
    assert gate.holding(lambda: gate.page.word) == 0
    assert gate.suspensions == 0


def test_a_holder_waits_while_offline_work_has_its_floor(gate):
    wanted(gate).floor = 0.5
    began = time.monotonic()
    gate.holding(lambda: time.sleep(0.03))
    assert gate.holding(time.monotonic) >= began + 0.058


def test_suspensions_and_their_time_are_counted(gate):
    began = time.monotonic()
    for _ in range(3):
        wanted(gate).holding(lambda: time.sleep(0.01))
    assert gate.suspensions == 3
    assert 0.03 <= gate.suspended <= time.monotonic() - began
    assert gate.yields() == []


def test_the_time_to_yield_runs_from_the_raising_to_the_stopping(gate):
    def hold():
        time.sleep(0.005)
        passed = in_background(gate.pass_)
        time.sleep(0.02)
        return passed

    began = time.monotonic()
    while not gate.yields():
        assert time.monotonic() < began + PATIENCE
        wanted(gate).holding(hold).result(PATIENCE)
    (seconds,) = gate.yields()
    assert 0.005 <= seconds <= gate.suspended


def random_bytes(rng):
    return rng.randbytes(PAGE_BYTES)


def odd_times(rng):
    """Random bytes almost never read as a time near enough to be trusted."""
    now = time.monotonic()
    odd = [0, -0.0, math.nan, math.inf, -math.inf, now - 9, now, now + 0.05, now + 30, now + 1e9]
    times = rng.choices(odd, k=PAGE_BYTES // 8 - 1)
    return rng.randbytes(8) + struct.pack(f"{len(times)}d", *times)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("garbage", [random_bytes, odd_times])
def test_a_page_of_garbage_blocks_nobody_for_long(path, garbage, seed):
    path.touch(0o600)
    path.write_bytes(garbage(random.Random(seed)))
    gate = Gate(str(path))
    gate.floor = 0.1
    for _ in range(2):
        in_background(lambda: gate.watching(lambda: gate.holding(int))).result(10)
        wait_at(gate)
    assert gate.page.word == 0
