"""In any order of events, each request is settled once, with its own rows or a justified error."""

import math
from collections import Counter, defaultdict
from itertools import count

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from crosslane.errors import DeadlineError, DeviceError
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
    rows_of,
)

LONGEST = 8
ROUTES = [(0,), (1,), (2,), (0, 1), (1, 0), (0, 2)]  # station 0 is the CPU
STATIONS = [(1, math.inf), (2, math.inf), (2, MS / 5)]  # ports, and lead
picks = st.integers(0, 11)
withins = st.sampled_from([0.0, MS, 1.0, 1.0])
budgets = st.tuples(st.sampled_from([LONGEST, 20, 100]), st.sampled_from([1, 3, 100]))
models = st.tuples(
    st.dictionaries(st.sampled_from(ROUTES), budgets, min_size=1, max_size=3),
    st.booleans(),  # whether it can fall back on the CPU
)


def pick(items, index):
    return items[index % len(items)]


def names_in(batch):
    return rows_of(batch)[:, 0].astype(int).tolist()


class Interleavings(RuleBasedStateMachine):
    @initialize(
        kinds=st.lists(st.sampled_from(STATIONS), min_size=3, max_size=3),
        layouts=st.lists(models, min_size=1, max_size=3),
    )
    def deploy(self, kinds, layouts):
        self.scheduler, self.now, self.names = Scheduler(), 100.0, count()
        self.stations = [Station(f"s{index}", *kind) for index, kind in enumerate(kinds)]
        self.models = [
            (
                [self.plan(route, *budget) for route, budget in routes.items()],
                [self.plan((0,), 12, 2)] if spare and (0,) not in routes else [],
            )
            for routes, spare in layouts
        ]
        self.plans = [plan for model in self.models for plans in model for plan in plans]
        self.requests, self.told, self.left, self.flying = [], set(), set(), []
        self.awake, self.alarms = set(), defaultdict(lambda: math.inf)
        self.in_use = set()  # the sequences that are in a run, or have been answered
        self.failures = defaultdict(list)  # by sequence, the plans that have failed it
        self.errors = defaultdict(list)  # by request, those that were not a device's

    def plan(self, route, tokens, sequences):
        stages = ((self.stations[at], gpu_speed() if at else cpu_speed()) for at in route)
        return make_plan(*stages, max_tokens=tokens, max_sequences=sequences)

    def waiting(self):
        return [r for r in self.requests if r not in self.told and r not in self.left]

    @rule(
        model=picks,
        lengths=st.lists(st.integers(1, LONGEST), min_size=1, max_size=7),
        pool_from=st.integers(0, 1),
        timeout=st.sampled_from([math.inf, math.inf, 0.0, 5 * MS, 1.0]),
        may_run=st.booleans(),
    )
    def submit(self, model, lengths, pool_from, timeout, may_run):
        batch = make_batch(lengths, self.names, pool_from)
        request = Request(batch, *pick(self.models, model), self.now + timeout)
        self.requests.append(request)
        self.scheduler.submit(request, self.now)
        if may_run and (run := self.scheduler.take_own(request, self.now)):
            assert [piece.request for piece in run.pieces] == [request]
            assert run.host is request
            self.started(run)
        self.attend()

    @rule(model=picks, callers=st.integers(2, 5))
    def crowd_in(self, model, callers):
        """Requests that are small enough to merge."""
        for _ in range(callers):
            self.submit(model, [1], 0, math.inf, may_run=False)

    @rule(model=picks, callers=st.integers(1, 4), within=withins, interrupted=st.booleans())
    def turn_of_a_loop(self, model, callers, within, interrupted):
        """The last of its callers may run the work of them all."""
        self.crowd_in(model, callers)
        self.launch(self.requests[-1], within)
        if interrupted:
            self.abandon_for(self.requests[-1])

    @precondition(lambda self: self.requests)
    @rule(index=picks, within=withins)
    def launch_late(self, index, within):
        """By now its request may have been taken, answered or withdrawn."""
        self.launch(pick(self.requests[-3:], index), within)

    @precondition(lambda self: self.requests)
    @rule(index=picks)
    def abandon(self, index):
        hosts = [run.host for run in self.flying if run.host is not None]
        self.abandon_for(pick(hosts + self.requests[-1:], index))

    @rule(index=picks)
    def take(self, index):
        self.take_at(pick([s for s in self.stations if self.is_due(s)] or self.stations, index))

    @rule()
    def take_everything(self):
        while due := [station for station in self.stations if self.is_due(station)]:
            self.take_at(due[0])

    @precondition(lambda self: self.flying)
    @rule(index=picks, held_up=st.sampled_from([0.0, 0.0, 3 * MS]), interrupted=st.booleans())
    def finish(self, index, held_up, interrupted):
        run = self.flying.pop(index % len(self.flying))
        called, self.now = self.now, self.now + held_up + MS
        timing = Timing(called, called, called + held_up, self.now - MS / 10, self.now)
        is_last = run.stage is run.plan.stages[-1]
        self.scheduler.finish(run, timing, output_of(run))
        if interrupted and run.host is not None:
            self.abandon_for(run.host)
        elif not is_last and self.scheduler.take_on(run, self.now):
            assert run.host is not None
            self.started(run)
        self.attend()

    @precondition(lambda self: self.flying)
    @rule(index=picks, kind=st.sampled_from([DeviceError, DeviceError, MemoryError]))
    def fail(self, index, kind):
        run, error = self.flying.pop(index % len(self.flying)), kind("broken")
        for piece in run.pieces:
            if kind is DeviceError:
                for name in names_in(piece.batch):
                    self.in_use.remove(name)
                    self.failures[name].append(run.plan)
            else:
                self.errors[piece.request].append(error)
        self.scheduler.fail(run, error, self.now)
        self.attend()

    @precondition(lambda self: self.requests)
    @rule(index=picks)
    def withdraw(self, index):
        """A caller may also leave just after it was answered."""
        request = pick(self.waiting() + self.requests[-1:], index)
        self.left.add(request)
        self.drop_runs_of(request)
        self.scheduler.withdraw(request, self.now)
        self.attend()

    @rule(seconds=st.sampled_from([MS, 10 * MS, 0.3, 20.0]))
    def time_passes(self, seconds):
        self.now += seconds

    def launch(self, request, within):
        if run := self.scheduler.take_own(request, self.now, within):
            company = [piece.request for piece in run.pieces]
            assert run.host is request
            assert request in company
            assert all(each.deadline == math.inf for each in company)
            assert len(run.plan.stages) == 1
            assert run.due <= self.now + within + 1e-9
            assert not run.stage.station.queues
            self.started(run)
        self.attend()

    def abandon_for(self, host):
        self.drop_runs_of(host)
        self.scheduler.abandon(host, self.now)
        self.attend()

    def drop_runs_of(self, host):
        for run in [run for run in self.flying if run.host is host]:
            self.flying.remove(run)
            for piece in run.pieces:
                self.in_use.difference_update(names_in(piece.batch))

    def is_due(self, station):
        return station in self.awake or self.alarms[station] <= self.now

    def take_at(self, station):
        """The thread that asks is then either busy or asleep, so another must be woken anew."""
        self.awake.discard(station)
        self.alarms.pop(station, None)
        if (run := self.scheduler.take(station, self.now)) is not None:
            assert run.stage.station is station
            self.started(run)
        else:
            self.alarms[station] = self.scheduler.next_probe(station)
            assert self.alarms[station] > self.now
        self.attend()

    def started(self, run):
        assert run not in self.flying
        station = run.stage.station
        if ahead := [other for other in self.flying if other.stage.station is station]:
            assert ahead[-1].due - self.now <= station.lead
        self.flying.append(run)
        if run.step or not run.pieces:
            return
        batches = [piece.batch for piece in run.pieces]
        assert run.tokens == sum(b.token_count for b in batches) <= run.plan.max_tokens
        assert run.sequences == sum(b.sequence_count for b in batches) <= run.plan.max_sequences
        assert len({batch.pool_from for batch in batches}) == 1
        for piece in run.pieces:
            request = piece.request
            assert request in self.waiting()
            assert request.deadline > self.now
            assert run.plan in (*request.plans, *request.fallbacks)
            for name in names_in(piece.batch):
                assert name not in self.in_use
                assert run.plan not in self.failures[name]
                self.in_use.add(name)

    def attend(self):
        self.awake |= self.scheduler.stirred
        for request in self.scheduler.settled:
            assert request in self.waiting()
            assert self.is_justified(request)
            self.told.add(request)
        self.scheduler.stirred.clear()
        self.scheduler.settled.clear()

    def is_justified(self, request):
        match request.error:
            case None:
                return is_answered(request)
            case DeadlineError():
                return request.deadline <= self.now
            case DeviceError():
                every = {*request.plans, *request.fallbacks}
                return any(set(self.failures[name]) == every for name in names_in(request.batch))
        return request.error in self.errors[request]

    @invariant()
    def stations_hold_what_was_taken_within_their_ports(self):
        for station in self.stations:
            taken = [run for run in self.flying if run.stage.station is station]
            assert Counter(station.running) == Counter(taken)
            assert len(taken) <= station.ports

    @invariant()
    def queues_hold_only_waiting_work_and_count_it(self):
        waiting = self.waiting()
        assert not any(request.settled for request in waiting)
        for plan in self.plans:
            assert plan.queued_tokens == sum(queue.tokens for queue in plan.queues.values())
            for queue in plan.queues.values():
                assert all(piece.request in waiting for piece in queue.pieces)
                assert queue.tokens == sum(piece.batch.token_count for piece in queue.pieces)
                assert queue.sequences == sum(piece.batch.sequence_count for piece in queue.pieces)
                assert plan.stages[0].station.queues.count(queue) == bool(queue.pieces)

    @invariant()
    def no_work_is_lost(self):
        arrived = [run for station in self.stations for run in station.arrived]
        assert all(run.host is None for run in arrived)
        queues = [queue for station in self.stations for queue in station.queues]
        held = Counter()
        for holder in (*self.flying, *arrived, *queues):
            for piece in holder.pieces:
                held[piece.request] += piece.batch.sequence_count
        assert all(held[request] == request.unanswered > 0 for request in self.waiting())

    @invariant()
    def no_wake_up_is_lost(self):
        for station in self.stations:
            if station in self.awake or len(station.running) == station.ports:
                continue
            if station.running and station.lead < math.inf:  # it may wait for the end of that run
                continue
            assert not station.arrived
            for queue in station.queues:  # it may be held back, by runs that wait further on
                assert any(stage.station.arrived for stage in queue.plan.stages[1:])
            if station.probes and not station.running:
                assert self.alarms[station] <= min(station.probes.values())

    @invariant()
    def a_failed_plan_will_be_tried_again(self):
        under_way = [*self.flying, *(run for station in self.stations for run in station.arrived)]
        probed = {run.plan for run in under_way if not run.pieces}
        for plan in self.plans:
            assert plan.fault is None or plan in probed or plan in plan.stages[0].station.probes

    def teardown(self):
        """With no more faults or callers, everything is settled and the scheduler falls silent."""
        if not hasattr(self, "plans"):
            return
        for _ in range(2000):
            self.take_everything()
            if self.flying:
                self.finish(0, 0.0, interrupted=False)
                self.no_wake_up_is_lost()
            elif (alarm := min(self.alarms.values(), default=math.inf)) < math.inf:
                self.now = alarm
            else:
                break
        assert not self.waiting()
        assert not any(request.pieces for request in self.requests)
        assert not any(plan.fault for plan in self.plans)
        for station in self.stations:
            assert not any((station.running, station.arrived, station.queues, station.probes))


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking a failure takes minutes
    max_examples=100,
    stateful_step_count=50,
    suppress_health_check=list(HealthCheck),
)
