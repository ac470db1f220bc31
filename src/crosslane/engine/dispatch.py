"""The engine: the threads that run what the scheduler decides, for every model in the process.

A station has a thread for each of its ports. It takes a run, sends it through the lane, and tells
the callers. A caller that would only wait for that thread does the job itself.
"""

import logging
import os
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from threading import Condition, Lock, Thread, current_thread

from crosslane.backends import Backend
from crosslane.backends.cpu import topology
from crosslane.engine import tracing
from crosslane.program import Batch
from crosslane.scheduling import Plan, Request, Run, Scheduler, Station

log = logging.getLogger("crosslane")

_IDLE_LIFE = 60.0  # seconds, after which a thread with nothing to do ends


@dataclass
class _Crew:
    cpus: tuple[int, ...]
    wake: Condition
    threads: set[Thread] = field(default_factory=set)
    asleep: int = 0


class Engine:
    def __init__(self) -> None:
        self._lock = Lock()
        self._scheduler = Scheduler()
        self._stations: dict[Hashable, Station] = {}
        self._crews: dict[Station, _Crew] = {}

    def station(self, backend: Backend, offline: bool = False) -> Station:
        """Each priority has its own, so that online work never queues behind offline work."""
        key, gate = (backend.station, offline), backend.gate
        with self._lock:
            if key not in self._stations:
                station = Station(backend.device, backend.ports, backend.lead)
                if offline:
                    station.name, station.hosts = f"{backend.device} offline", False
                else:
                    station.would_suspend, station.turn_left = gate.would_suspend, gate.turn_left
                self._crews[station] = _Crew(backend.cpus, Condition(self._lock))
                self._stations[key] = station
            return self._stations[key]

    def has_had_online_work(self) -> bool:
        return any(s.hosts and s.last_ended > 0 for s in list(self._stations.values()))

    def submit(self, request: Request, may_run: bool) -> None:
        """With `may_run`, a request that can start at once runs on this thread."""
        with self._lock:
            now = time.monotonic()
            self._scheduler.submit(request, now)
            run = self._scheduler.take_own(request, now) if may_run else None
            self._attend()
        if run is not None:
            self._execute(run)

    def enqueue(self, request: Request) -> None:
        """Like `submit`, but nobody is woken until `launch`."""
        with self._lock:
            self._scheduler.submit(request, time.monotonic())

    def launch(self, last: Request, within: float) -> None:
        """Start what was enqueued. A run that will take under `within` seconds is done here."""
        try:
            with self._lock:
                run = self._scheduler.take_own(last, time.monotonic(), within)
                self._attend()
            if run is not None:
                self._execute(run)
        except BaseException:
            with self._lock:
                self._scheduler.mend(last)
                self._scheduler.abandon(last, time.monotonic())
                self._attend()
            raise

    def withdraw(self, requests: Sequence[Request], interrupted: bool = False) -> None:
        with self._lock:
            if interrupted:
                self._scheduler.mend(requests[-1])
            for request in requests:
                self._scheduler.withdraw(request, time.monotonic())
            self._attend()

    def retire(self, plans: Iterable[Plan]) -> None:
        with self._lock:
            for plan in plans:
                self._scheduler.retire(plan)

    def after_fork(self) -> None:
        """The child has none of the parent's threads, and so none of its callers."""
        self._lock, self._scheduler = Lock(), Scheduler()
        for station, crew in self._crews.items():
            self._crews[station] = _Crew(crew.cpus, Condition(self._lock))
            station.running.clear()
            station.arrived.clear()
            for piece in [piece for queue in station.queues for piece in queue.pieces]:
                piece.queue.discard(piece)

    def _execute(self, run: Run) -> None:
        while self._execute_stage(run):
            pass

    def _execute_stage(self, run: Run) -> bool:
        """Returns whether this thread is to do the next stage too."""
        plan, stage, scheduler = run.plan, run.stage, self._scheduler
        try:
            if run.step:
                batch, places, rows = run.carried
            else:
                batches = [piece.batch for piece in run.pieces] or [stage.lane.least_batch()]
                batch = Batch.joined(batches)
                (batch, places), rows = batch.distinct(), None
                run.tokens, run.sequences = batch.token_count, batch.sequence_count
            if plan.ready_until > plan.last_ended:
                stage.lane.stand_by(plan.ready_until - time.monotonic())
            rows, timing = stage.lane.run_timed(batch, rows)
            if stage is not plan.stages[-1]:
                run.carried = batch, places, rows
            elif places is not None:
                rows = rows[places]
        except Exception as error:
            with self._lock:
                was_sound = plan.fault is None
                scheduler.fail(run, error, time.monotonic())
                self._attend()
            if was_sound and plan.fault is not None:
                log.warning("the plan %s is out of use until it works again: %s", plan.name, error)
            return False
        if tracing.current is not None:
            tracing.current.add_run(run, timing)
        with self._lock:
            was_faulty = plan.fault is not None
            scheduler.finish(run, timing, rows)
            goes_on = stage is not plan.stages[-1] and scheduler.take_on(run, timing.returned)
            self._attend()
        if was_faulty and plan.fault is None:
            log.warning("the plan %s works again", plan.name)
        return goes_on

    def _attend(self) -> None:
        """Wake whoever the scheduler has something for. The lock is held."""
        settled, stirred = self._scheduler.settled, self._scheduler.stirred
        for request in settled:
            if request.on_settled is not None:
                request.on_settled()
        settled.clear()
        for station in stirred:
            has_work = station.queues or station.arrived or station.probes
            if has_work and station.has_room(time.monotonic()):
                crew = self._crews[station]
                if crew.asleep:
                    crew.wake.notify()
                elif len(crew.threads) < station.ports:
                    name = f"crosslane {station.name}"
                    thread = Thread(target=self._serve, args=(station,), name=name, daemon=True)
                    thread.start()
                    crew.threads.add(thread)
        stirred.clear()

    def _serve(self, station: Station) -> None:
        with topology.running_on(self._crews[station].cpus):
            while (run := self._next_run(station)) is not None:
                self._execute(run)
                del run  # or an idle thread would keep a dropped model alive

    def _next_run(self, station: Station) -> Run | None:
        crew = self._crews[station]
        with self._lock:
            leave_at = time.monotonic() + _IDLE_LIFE
            while True:
                now = time.monotonic()
                run = self._scheduler.take(station, now)
                self._attend()
                if run is not None:
                    return run
                if now >= leave_at and not station.probes:
                    crew.threads.discard(current_thread())
                    return None
                crew.asleep += 1
                crew.wake.wait(min(self._scheduler.next_probe(station) - now, _IDLE_LIFE))
                crew.asleep -= 1


ENGINE = Engine()
os.register_at_fork(after_in_child=ENGINE.after_fork)
