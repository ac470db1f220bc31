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
_STANDBY = 0.05  # seconds that a lane stays ready between the queries that it takes for a busy GPU
_QUERY_TOKENS = 128
_SERVED = attrgetter("served")
_MAX_ARRIVED = 2  # runs that wait between two stages, each with a matrix of activations


class Scheduler:
    def __init__(self) -> None:
        self.settled: list[Request] = []  # whose callers must be told
        self.stirred: set[Station] = set()  # which may have something new to take
        self._runs = 0
        self._held_back: set[Station] = set()  # by a full station further on

    def submit(self, request: Request, now: float) -> None:
        request.submitted, batch = now, request.batch
        # In a burst, the router is asked again only once the queue that it chose has grown by half.
        for plan in request.plans:
            if plan.stages[0].station.queues:
                queue = plan.queue(batch)
                fits = batch.sequence_count <= plan.max_sequences
                if fits and queue.tokens + batch.token_count <= queue.open_up_to:
                    request.pieces.append(piece := Piece(request, batch, 0, queue, ()))
                    queue.add(piece)
                    self.stirred.add(plan.stages[0].station)
                    return
        self._place(request, batch, 0, (), now)

    def take(self, station: Station, now: float) -> Run | None:
        """The station's next run, if it has a free port. The caller must finish or fail it."""
        if not station.has_room(now):
            return None
        run = self._arrival(station) or self._probe(station, now) or self._merge(station, now)
        if run is not None:
            self._start(run, now)
            if station.queues or station.arrived:
                self.stirred.add(station)
        return run

    def take_own(self, request: Request, now: float, within: float | None = None) -> Run | None:
        """A run for the request's caller to do, which saves waking two threads.

        It must be next at a free station, and alone. With `within`, it may have company if it will
        be done in so many seconds. A caller that does not see it through must `abandon` it.
        """
        if len(request.pieces) != 1:
            return None
        queue = request.pieces[0].queue
        station = queue.plan.stages[0].station
        if station.queues != [queue] or station.arrived or not station.has_room(now):
            return None
        if not station.hosts:
            return None
        if request.pieces[0] not in queue.pieces or not (
            len(queue.pieces) == 1 if within is None else _is_brief(queue, now, within)
        ):
            return None
        if len(queue.pieces) > 1:
            request.company = list(queue.pieces)
        if (run := self._merge(station, now)) is not None:
            run.host = request
            self._start(run, now)
        return run

    def take_on(self, run: Run, now: float) -> bool:
        """After `finish`, let the caller that did one stage do the next, if it is free to start."""
        station = run.stage.station
        if run.host is None or run not in station.arrived:
            return False
        if station.arrived[0] is run and station.has_room(now):
            self._arrival(station)
            self._start(run, now)
            return True
        run.host = None
        return False

    def finish(self, run: Run, timing: Timing, rows: Floats | None) -> None:
        """`rows` has one for each sequence of the run's pieces, if this was its last stage."""
        stage, plan = run.stage, run.plan
        station, now = stage.station, timing.returned
        # If another run has yet to report, the time that this one waited may have been its.
        free_since = station.last_ended if len(station.running) == 1 else timing.started
        held_up = stage.cost.observe(run.tokens, run.sequences, timing, free_since)
        station.contention.observe(held_up)
        station.count(timing)
        run.computed += timing.ended - timing.started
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
        if run.host is not None:
            run.host.company = ()

    def fail(self, run: Run, error: BaseException, now: float) -> None:
        """After a DeviceError the plan is out of use, and its work goes to the others."""
        self._vacate(run, now)
        plan = run.plan
        if run.host is not None:
            run.host.company = ()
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
        self._place_again(run.pieces, (plan,), now)
        self._place_again(waiting, (), now)

    def withdraw(self, request: Request, now: float) -> None:
        """Its caller has left."""
        request.settled = True
        self._drop_pieces(request)
        self.abandon(request, now)

    def abandon(self, host: Request, now: float) -> None:
        """Its caller was interrupted, perhaps in a run. The work in that run is queued again."""
        # An interrupt can also come between a queue and a run, or between two answers.
        strays = dict.fromkeys(host.company)
        for plan in (*host.plans, *host.fallbacks):
            for stage in plan.stages:
                station = stage.station
                for run in [run for run in station.running if run.host is host]:
                    self._vacate(run, now)
                    strays |= dict.fromkeys(run.pieces)
                for run in station.arrived:
                    if run.host is host:
                        run.host = None
                self.stirred.add(station)
        for piece in strays:
            piece.queue.discard(piece)
        self._place_again([piece for piece in strays if piece in piece.request.pieces], (), now)
        host.company = ()

    def mend(self, request: Request) -> None:
        """Its caller was interrupted, perhaps inside one of these methods."""
        for plan in (*request.plans, *request.fallbacks):
            for queue in plan.queues.values():
                queue.recount()

    def retire(self, plan: Plan) -> None:
        """Its model is closed. What is still queued will fail on the closed lanes."""
        plan.retired = True
        plan.stages[0].station.probes.pop(plan, None)

    @staticmethod
    def next_probe(station: Station) -> float:
        """When `take` will have something, even if nothing else happens."""
        if station.running:  # its end will stir the station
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
            piece.queue.open_up_to = min(piece.queue.tokens * 3 // 2, plan.max_tokens)
            first += part.sequence_count
        self.stirred.add(plan.stages[0].station)
        for other in plans:
            if other is not plan:
                for stage in other.stages:
                    if stage.station.contention.delay or stage.station.would_suspend():
                        self._avoiding(other, stage.station, plan, batch, now)

    def _place_again(self, pieces: list[Piece], blamed: tuple[Plan, ...], now: float) -> None:
        for piece in pieces:
            request = piece.request
            if not request.settled:
                request.pieces.remove(piece)
                self._place(request, piece.batch, piece.first, piece.failed_on + blamed, now)

    def _avoiding(
        self, avoided: Plan, station: Station, plan: Plan, batch: Batch, now: float
    ) -> None:
        """`plan` has taken a batch, while the station of `avoided` has other work."""
        # Nothing tells us that a GPU which gets no work is free again, unless we ask.
        if station.contention.delay and not station.running:
            self._probe_at(avoided, max(now, station.last_ended + _PROBE_CONTENDED))
        if batch.token_count <= _QUERY_TOKENS and station is not plan.stages[0].station:
            if 0 < now - plan.relieved_at < _STANDBY:
                plan.ready_until = now + _STANDBY
            plan.relieved_at = now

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
        for queue in sorted(station.queues, key=_SERVED):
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
                request.answer(piece.first, rows[at : at + count])
                request.plan = run.plan
                request.computed += run.computed
                if request.unanswered <= 0:
                    self.settled.append(request)
                    request.settled = True
                    request.pieces.clear()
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


def _is_brief(queue: Queue, now: float, within: float) -> bool:
    """Whether it is whole requests that make one short run, with no deadline for it to pass."""
    plan, (stage, *later) = queue.plan, queue.plan.stages
    if later or queue.tokens > plan.max_tokens or queue.sequences > plan.max_sequences:
        return False
    station = stage.station
    seconds = sum(stage.cost.estimate(queue.tokens, queue.sequences, now))
    if station.running or station.contention.delay + station.deferral() + seconds > within:
        return False
    return all(p.request.deadline == NEVER and len(p.request.pieces) == 1 for p in queue.pieces)
