"""A decoder's lanes at one priority, and the way of a Step through them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread

from crosslane.backends import Backend, Lane
from crosslane.backends.cpu import topology
from crosslane.engine import tracing
from crosslane.engine.dispatch import ENGINE
from crosslane.preemption._gate import Gate
from crosslane.program import Floats, Step
from crosslane.scheduling.sequences import Budget

_SPIN = 0.0003  # seconds, for which the cpu's threads keep their cores after a step


class Part:
    """One Program of a stage, on its device."""

    def __init__(self, backend: Backend, lane: Lane, offline: bool) -> None:
        self.backend, self.lane = backend, lane
        self._station = ENGINE.station(backend, offline)

    def run(self, step: Step, rows: Floats | None) -> Floats:
        rows, timing = self.lane.run_timed(step, rows)
        self._station.count(timing)
        if tracing.current is not None:
            tracing.current.add_step(self._station, step, timing)
        return rows


class _Partner:
    """A thread that runs a part while the loop's own runs another."""

    def __init__(self, cpus: tuple[int, ...]) -> None:
        self.asked: SimpleQueue[tuple[Part, Step, Floats | None] | None] = SimpleQueue()
        self.answers: SimpleQueue[Floats | Exception] = SimpleQueue()
        Thread(target=self._serve, args=(cpus,), name="crosslane part", daemon=True).start()

    def _serve(self, cpus: tuple[int, ...]) -> None:
        with topology.running_on(cpus):
            while (work := self.asked.get()) is not None:
                self.answers.put(_outcome(*work))


Partners = dict[Backend, _Partner]


class Pipeline:
    """The stages run in order. The parts of one run at the same time, and are summed."""

    def __init__(self, stages: list[list[Part]], offline: bool) -> None:
        self._stages = stages
        self.lanes = [part.lane for stage in stages for part in stage]
        self.backends = list(dict.fromkeys(part.backend for stage in stages for part in stage))
        self.name = "+".join(each.device for each in self.backends) + " offline" * offline
        self.budget = Budget(
            min(lane.max_tokens for lane in self.lanes),
            min(lane.max_sequences for lane in self.lanes),
        )
        self.cpu_gate = next((each.gate for each in self.backends if each.device == "cpu"), None)
        self.draws = len(self.lanes) == 1 and self.lanes[0].draws
        self.steps = 0
        self._offline = offline

    @contextmanager
    def staffed(self) -> Iterator[Partners]:
        """For the life of the thread that calls `run`. Others are added as they are needed."""
        partners: Partners = {}
        try:
            with topology.running_on(self.backends[0].cpus):
                yield partners
        finally:
            for partner in partners.values():
                partner.asked.put(None)

    def run(self, step: Step, partners: Partners) -> Floats:
        if not self._offline and self.cpu_gate is not None and self.cpu_gate.would_suspend():
            _count_gap(self.cpu_gate)
        rows = None
        for stage in self._stages:
            rows = _summed(stage, step, rows, partners) if stage[1:] else stage[0].run(step, rows)
        assert rows is not None
        self.steps += 1
        return rows

    def close(self) -> None:
        for lane in reversed(self.lanes):
            lane.close()


def _count_gap(gate: Gate) -> None:
    """Count the time between two online steps as a hold, or it would be paid as offline's floor.

    The gate is down then, but our threads spin, so offline ones get no core. To really hold it
    would gain nothing, and a step inside that hold would wait out offline's turn with the gate up.
    """
    now = time.monotonic()  # the gate leaves out what overlaps an earlier hold
    gate.page.lower(gate.page.raise_(now - _SPIN), now, gate.floor)


def _summed(stage: list[Part], step: Step, rows: Floats | None, partners: Partners) -> Floats:
    """It waits for every part even if one fails, since they may still be writing to pages."""
    first, *others = stage
    for part in others:
        if part.backend not in partners:
            partners[part.backend] = _Partner(part.backend.cpus)
    for part in others:
        partners[part.backend].asked.put((part, step, rows))
    outcomes = [_outcome(first, step, rows)]
    outcomes += [partners[part.backend].answers.get() for part in others]
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        results.append(outcome)
    return sum(results[1:], results[0])


def _outcome(part: Part, step: Step, rows: Floats | None) -> Floats | Exception:
    try:
        return part.run(step, rows)
    except Exception as error:
        return error
