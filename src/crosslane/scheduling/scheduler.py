"""The scheduler: submit, take, and then finish or fail.

It never waits for a batch to fill. A station that is free takes whatever is queued, so batches are
as large as the load makes them. Its queues take turns, the one that was served longest ago first.

The caller holds one lock around every method, and afterwards attends to `settled` and `stirred`.
"""

from operator import attrgetter

from crosslane.errors import DeadlineError, DeviceError
from crosslane.program import Batch, Floats, Timing
from crosslane.scheduling.router import free_time, route
from crosslane.scheduling.work import NEVER, Piece, Plan, Queue, Request, Run, Station

_PROBE_CONTENDED = 0.25  # seconds between probes of a GPU that is being avoided
_PROBE_EASING = 0.01  # and once one of them has not been held up
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 8.0  # between probes of a plan that has failed
_MAX_ARRIVED = 2  # runs that wait between two stages, each with a matrix of activations


class Scheduler:
    def __init__(self) -> None:
        self.settled: list[Request] = []  # whose callers must be told
        self.stirred: set[Station] = set()  # which may have something new to take
        self._runs = 0
        self._held_back: set[Station] = set()  # by a full station further on

    def submit(self, request: Request, now: float) -> None:
        request.submitted = now
        self._place(request, request.batch, 0, (), now)

    def take(self, station: Station, now: float) -> Run | None:
        """The station's next run, if it has a free port. The caller must finish or fail it."""
        if len(station.running) >= station.ports:
            return None
        run = self._arrival(station) or self._probe(station, now) or self._merge(station, now)
        if run is not None:
            self._start(run, now)
            if station.queues or station.arrived:
                self.stirred.add(station)
        return run

    def take_own(self, request: Request, now: float) -> Run | None:
        """The run of a request that is alone at a free station. Its caller then saves two wakes."""
        if len(request.pieces) != 1:
            return None
        queue = request.pieces[0].queue
        station = queue.plan.stages[0].station
        alone = len(queue.pieces) == len(station.queues) == len(queue.plan.stages) == 1
        if not alone or station.arrived or len(station.running) >= station.ports:
            return None
        if (run := self._merge(station, now)) is not None:
            run.host = request
            self._start(run, now)
        return run

    def finish(self, run: Run, timing: Timing, rows: Floats | None) -> None:
        """`rows` has one for each sequence of the run's pieces, if this was its last stage."""
        stage, plan = run.stage, run.plan
        station, now = stage.station, timing.returned
        held_up = stage.cost.observe(run.tokens, run.sequences, timing, station.last_ended)
        station.contention.observe(held_up)
        station.last_ended = max(station.last_ended, timing.ended)
        self._vacate(run, now)
        if run.step + 1 < len(plan.stages):
            run.step += 1
            run.stage.station.arrived.append(run)
            self.stirred.add(run.stage.station)
        elif not run.pieces:
            plan.fault = None
            if any(stage.station.contention.easing for stage in plan.stages):
                self._probe_at(plan, now + _PROBE_EASING)
        else:
            assert rows is not None
            plan.batches, plan.last_ended, plan.backoff = plan.batches + 1, now, 0.0
            self._answer(run, rows)

    def fail(self, run: Run, error: BaseException, now: float) -> None:
        """After a DeviceError the plan is out of use, and its work goes to the others."""
        self._vacate(run, now)
        plan = run.plan
        probing_fault = not run.pieces and plan.fault is not None  # any error leaves it out of use
        if not isinstance(error, DeviceError) and not probing_fault:
            for piece in run.pieces:
                self._settle(piece.request, error)
            return
        plan.fault = str(error)
        plan.backoff = min(max(2 * plan.backoff, _FIRST_BACKOFF), _LONGEST_BACKOFF)
        self._probe_at(plan, now + plan.backoff)
        waiting = [piece for queue in plan.queues.values() for piece in queue.pieces]
        for piece in waiting:
            piece.queue.discard(piece)
        for pieces, blamed in ((run.pieces, (plan,)), (waiting, ())):
            for piece in pieces:
                request = piece.request
                if not request.settled:
                    request.pieces.remove(piece)
                    failed_on = piece.failed_on + blamed
                    self._place(request, piece.batch, piece.first, failed_on, now)

    def withdraw(self, request: Request, now: float) -> None:
        """Its caller has left, perhaps in the middle of running it."""
        request.settled = True
        self._drop_pieces(request)
        for plan in (*request.plans, *request.fallbacks):
            station = plan.stages[0].station
            for run in [run for run in station.running if run.host is request]:
                self._vacate(run, now)
            self.stirred.add(station)

    def retire(self, plan: Plan) -> None:
        """Its model is closed. What is still queued will fail on the closed lanes."""
        plan.retired = True
        plan.stages[0].station.probes.pop(plan, None)

    @staticmethod
    def next_probe(station: Station) -> float:
        """When `take` will have something, even if nothing else happens."""
        if len(station.running) >= station.ports:
            return NEVER
        return min(station.probes.values(), default=NEVER)

    def _place(
        self, request: Request, batch: Batch, first: int, failed_on: tuple[Plan, ...], now: float
    ) -> None:
        plans = [plan for plan in request.plans if plan.fault is None and plan not in failed_on]
        if not plans:
            untried = [p for p in (*request.plans, *request.fallbacks) if p not in failed_on]
            # With no sound plan left, a failed one is worth a try: it may be back.
            plans = [plan for plan in untried if plan.fault is None] or untried
        if not plans:
            self._settle(request, DeviceError(failed_on[-1].fault or "the device failed"))
            return
        plan = route(plans, batch, now)
        for part in batch.split(plan.max_tokens, plan.max_sequences):
            piece = Piece(request, part, first, plan.queue(part), failed_on)
            request.pieces.append(piece)
            piece.queue.add(piece)
            first += part.sequence_count
        self.stirred.add(plan.stages[0].station)
        for other in plans:
            if other is not plan:
                self._watch(other, now)

    def _watch(self, plan: Plan, now: float) -> None:
        """Nothing tells us that a GPU which gets no work is free again, unless we ask."""
        for stage in plan.stages:
            station = stage.station
            if station.contention.delay and not station.running:
                self._probe_at(plan, max(now, station.last_ended + _PROBE_CONTENDED))

    def _probe_at(self, plan: Plan, when: float) -> None:
        station = plan.stages[0].station
        if when < station.probes.get(plan, NEVER) and not plan.retired:
            station.probes[plan] = when
            self.stirred.add(station)

    def _arrival(self, station: Station) -> Run | None:
        if not station.arrived:
            return None
        self.stirred |= self._held_back
        self._held_back.clear()
        return station.arrived.popleft()

    def _probe(self, station: Station, now: float) -> Run | None:
        for plan, due in station.probes.items():
            if due <= now:
                del station.probes[plan]
                return Run(plan, [], 1, 1)
        return None

    def _merge(self, station: Station, now: float) -> Run | None:
        for queue in sorted(station.queues, key=attrgetter("served")):
            later = queue.plan.stages[1:]
            if later and len(later[0].station.arrived) >= _MAX_ARRIVED:
                self._held_back.add(station)
            elif (run := self._fill(queue, now)).pieces:
                self._runs += 1
                queue.served = self._runs
                return run
        return None

    def _fill(self, queue: Queue, now: float) -> Run:
        plan = queue.plan
        pieces: list[Piece] = []
        late, tokens, sequences = [], 0, 0
        for piece in queue.pieces:
            if piece.request.deadline <= now:
                late.append(piece.request)
                continue
            more_tokens = tokens + piece.batch.token_count
            more_sequences = sequences + piece.batch.sequence_count
            if pieces and (more_tokens > plan.max_tokens or more_sequences > plan.max_sequences):
                break
            pieces.append(piece)
            tokens, sequences = more_tokens, more_sequences
        for piece in pieces:
            queue.discard(piece)
        for request in late:
            self._settle(request, DeadlineError("the deadline passed while the call was queued"))
        return Run(plan, pieces, tokens, sequences)

    def _start(self, run: Run, now: float) -> None:
        stage = run.stage
        station = stage.station
        seconds = sum(stage.cost.estimate(run.tokens, run.sequences, now))
        run.due = free_time(station, now) + station.contention.delay + seconds
        station.running.append(run)

    def _vacate(self, run: Run, now: float) -> None:
        station = run.stage.station
        station.running.remove(run)
        # What is left starts now, however early or late that is.
        for other in station.running:
            if other.due > run.due:
                other.due += now - run.due
        if station.queues or station.arrived or station.probes:
            self.stirred.add(station)

    def _answer(self, run: Run, rows: Floats) -> None:
        at = 0
        for piece in run.pieces:
            request, count = piece.request, piece.batch.sequence_count
            if not request.settled:
                # A view would keep every other caller's rows alive.
                request.answer(
                    piece.first, rows[at : at + count].copy() if count < len(rows) else rows
                )
                if not request.unanswered:
                    request.settled = True
                    request.pieces.clear()
                    self.settled.append(request)
            at += count

    def _settle(self, request: Request, error: BaseException) -> None:
        if not request.settled:
            request.error, request.settled = error, True
            self._drop_pieces(request)
            self.settled.append(request)

    @staticmethod
    def _drop_pieces(request: Request) -> None:
        for piece in request.pieces:
            piece.queue.discard(piece)
        request.pieces.clear()
