"""The policy that suspends and resumes, a step at a time, against the fake driver."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from crosslane.preemption._gate import Gate
from tests.amd.fakes.driver import COMPUTE, SDMA, Driver

FAKES = Path(__file__).with_name("fakes")
TICK, POLL, LEASE, LINGER = 0.02, 0.0001, 0.1, 2
A, B, RESERVED, UNKNOWN = 11, 22, 33, 44  # GPUs
STEPS = 40  # of a random history, which has no more queues than that


@pytest.fixture(scope="module")
def kfd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stepper")
    subprocess.run(["cc", "-c", "-fPIC", FAKES / "kfd.c"], cwd=folder, check=True)
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", FAKES.parents[2] / "native"]
    subprocess.run(["c++", *flags, FAKES / "stepper.cpp", "kfd.o", "-ldl"], cwd=folder, check=True)
    driver = Driver(folder / "a.out")
    driver.library.step.argtypes = [ctypes.c_double, ctypes.c_bool]
    driver.library.step.restype = ctypes.c_double
    return driver


class World:
    """A guest, and a server on the two GPUs that have gates."""

    def __init__(self, kfd):
        self.kfd, self.now = kfd, 1000.0
        self._folder = tempfile.TemporaryDirectory()
        home = Path(self._folder.name).resolve()
        self.gates = {gpu: Gate(f"{home}/{gpu}") for gpu in (A, B)}
        self.pages = {gpu: gate.page for gpu, gate in self.gates.items()}
        (home / "kfd").touch()
        kfd.library.fake_reset()
        self._file = kfd.open(home / "kfd")
        kfd.library.fake_set_runtime(1)
        setup = f"{home}/kfd {A} 0 0 {home}/{A} {B} 0 0 {home}/{B} {RESERVED} 40 3 {home}/unused"
        kfd.library.attach(setup.encode())

    def step(self, after=0, listens=True):
        self.now += after
        pause = self.kfd.library.step(self.now, listens)
        assert 0 < pause <= TICK
        return pause

    def hold(self, gpu):
        ticket = self.pages[gpu].raise_(self.now)
        return lambda floor=0: self.pages[gpu].lower(ticket, self.now, floor)

    def close(self):
        self.kfd.library.detach()
        os.close(self._file)
        self._folder.cleanup()
        assert (self.kfd.suspended(), self.kfd["debugged"], self.kfd["misuses"]) == ([], 0, 0)


@pytest.fixture
def world(kfd):
    world = World(kfd)
    yield world
    world.close()


def test_a_gate_moves_its_own_gpus_queues_in_one_call_each_way(world, kfd):
    ours = [kfd.create(A), kfd.create(A, SDMA), kfd.create(A)]
    kfd.create(B), kfd.create(UNKNOWN)
    world.step()
    lower = world.hold(A)
    for after in (POLL, POLL, TICK):
        world.step(after)
        assert (kfd.suspended(), kfd["suspends"], kfd["resumes"]) == (ours, 1, 0)
    lower()
    for after in (POLL, POLL, TICK):
        world.step(after)
        assert (kfd.suspended(), kfd["suspends"], kfd["resumes"]) == ([], 1, 1)


def test_a_call_takes_at_most_1024_queues(world, kfd):
    queues = [kfd.create(A) for _ in range(1500)]
    lower = world.hold(A)
    world.step()
    assert (kfd.suspended(), kfd["suspends"]) == (queues, 2)
    lower()
    world.step(POLL)
    assert (kfd.suspended(), kfd["resumes"]) == ([], 2)


def test_a_queue_that_fails_holds_up_no_other_and_is_tried_once_a_tick(world, kfd):
    first, failing, last = (kfd.create(A) for _ in range(3))
    kfd.queues[failing].failures = 1
    world.hold(A)
    for _ in range(3):
        world.step(POLL)
        assert (kfd.suspended(), kfd["suspends"]) == ([first, last], 2)
    world.step(TICK)
    assert kfd.suspended() == [first, failing, last]


def test_a_new_queue_with_an_old_id_starts_afresh(world, kfd):
    queues = [kfd.create(A), kfd.create(RESERVED)]
    lower = world.hold(A)
    world.step()
    for queue in queues:
        kfd.library.fake_destroy(queue)
    assert kfd.suspended() == queues[:1]  # its destruction waits
    lower()
    world.step(POLL)
    assert [kfd.create(A), kfd.create(RESERVED)] == queues
    world.hold(A)
    world.step(POLL)
    assert (kfd.suspended(), kfd.queues[queues[1]].units) == (queues[:1], 40)


def test_a_queue_that_is_announced_after_its_suspension_is_resumed(world, kfd):
    queue, lower = kfd.create(A), world.hold(A)
    world.step()
    assert kfd.suspended() == [queue]
    kfd.library.fake_announce(queue)
    lower()
    world.step(POLL)
    assert kfd.suspended() == []


def test_a_dead_servers_lease_runs_out(world, kfd):
    queue = kfd.create(A)
    world.hold(A)
    world.step(LEASE - TICK)
    assert kfd.suspended() == [queue]
    world.step(TICK + POLL)
    assert (kfd.suspended(), world.pages[A].word) == ([], 0)


def test_a_guest_gets_its_floor_under_a_server_that_is_never_idle(world, kfd):
    kfd.create(A)
    world.step()
    page, running = world.pages[A], 0
    for _ in range(200):
        turn = page.next_chance(world.now) - world.now
        if turn:
            world.step()
            running += 0 if kfd.suspended() else turn
            world.now += turn
        assert page.is_wanted(world.now)
        lower = world.hold(A)
        world.step(0.001)
        assert kfd.suspended()
        lower(0.25)
    assert running / (world.now - 1000) == pytest.approx(0.25, abs=0.01)


def test_idle_queues_are_left_alone(world, kfd):
    queue = kfd.queues[kfd.create(A, packets=0)]
    world.step()
    assert world.pages[A].is_wanted(world.now)
    world.now += LINGER + 1
    world.hold(A)
    assert world.step() == TICK
    assert not world.pages[A].is_wanted(world.now)
    assert not queue.suspended
    queue.written = queue.read = 5  # work came and went between two looks
    world.step(TICK + POLL)
    assert world.pages[A].is_wanted(world.now)
    assert queue.suspended


def test_a_gate_is_polled_only_while_it_has_a_server(world, kfd):
    kfd.create(A)
    world.gates[B].serve()
    assert world.step() == TICK
    world.gates[A].serve()
    assert world.step(TICK + POLL) == POLL


def test_the_runtime_may_end_in_the_middle_of_a_step(world, kfd):
    queue = kfd.create(A)
    world.step()
    kfd.library.fake_destroy(queue)
    assert kfd.library.fake_set_runtime(0)
    world.hold(A)
    world.step(POLL, listens=False)
    assert not kfd.library.fake_take_answer()
    kfd.library.detach()
    assert kfd.library.fake_take_answer()


def test_a_session_that_ends_answers_a_runtime_that_a_new_queue_hides(world, kfd):
    kfd.create(A)
    assert kfd.library.fake_set_runtime(0)
    kfd.library.detach()
    assert kfd.library.fake_take_answer()


def test_whatever_happens_the_queues_follow_the_gates(kfd):
    gated = st.sampled_from([A, B])

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.world, self.live, self.holds = World(kfd), [], []

        def teardown(self):
            try:
                self.settle()
            finally:
                self.world.close()

        @rule(
            gpu=gated | st.sampled_from([RESERVED, UNKNOWN]), kind=st.sampled_from([COMPUTE, SDMA])
        )
        def create(self, gpu, kind):
            self.live.append(kfd.create(gpu, kind))

        @precondition(lambda self: self.live)
        @rule(which=st.integers(0, 99), is_destroyed=st.booleans())
        def upset(self, which, is_destroyed):
            if is_destroyed:
                kfd.library.fake_destroy(self.live.pop(which % len(self.live)))
            else:
                kfd.queues[self.live[which % len(self.live)]].failures = 2

        @precondition(lambda self: self.live)
        @rule()
        def announce(self):
            kfd.library.fake_announce(self.live[-1])

        @rule(interrupts=st.integers(0, 3), is_broken=st.booleans())
        def disturb(self, interrupts, is_broken):
            kfd["interrupts"], kfd["broken_runlist"] = interrupts, is_broken

        @precondition(lambda self: not self.live)
        @rule()
        def restart_runtime(self):
            for on in (0, 1):
                assert kfd.library.fake_set_runtime(on)
                self.world.step()
                assert kfd.library.fake_take_answer()

        @rule(gpu=gated, listens=st.booleans())
        def hold(self, gpu, listens):
            self.holds.append(self.world.hold(gpu))
            self.step(POLL, listens)

        @precondition(lambda self: self.holds)
        @rule(listens=st.booleans())
        def lower(self, listens):
            self.holds.pop(0)()
            self.step(POLL, listens)

        @rule(after=st.sampled_from([POLL, TICK, LEASE]), listens=st.booleans())
        def step(self, after, listens):
            self.world.step(after, listens)
            assert all(kfd.queues[number].gpu in (A, B) for number in self.suspended())

        @rule()
        def settle(self):
            """Once the driver is well again, one tick puts everything right."""
            kfd["broken_runlist"] = 0
            queues = {number: kfd.queues[number] for number in self.live}
            for queue in kfd.queues[:STEPS]:
                queue.failures = 0
            self.world.step(TICK + POLL)
            up = [gpu for gpu, page in self.world.pages.items() if page.word]
            assert self.suspended() == {number for number in queues if queues[number].gpu in up}
            assert all(queue.gpu in up for queue in kfd.queues[:STEPS] if queue.dying)
            for queue in queues.values():
                assert queue.units == (40 if (queue.gpu, queue.type) == (RESERVED, COMPUTE) else 0)
            calls = kfd["suspends"], kfd["resumes"]
            self.world.step(POLL)
            assert (kfd["suspends"], kfd["resumes"]) == calls

        def suspended(self):
            return {number for number in self.live if kfd.queues[number].suspended}

    chosen = settings(
        max_examples=100, stateful_step_count=STEPS, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(Machine, settings=chosen)
