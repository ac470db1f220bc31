"""The router: which plan would finish a batch first, counting the work that is ahead of it.

A second by which a batch would hold up offline work counts as a second of its own.
"""

from collections.abc import Sequence

from crosslane.program import Batch
from crosslane.scheduling.cost import IDLE_SECONDS
from crosslane.scheduling.work import Plan, Queue, Station

# A run can look this late only because its thread is waiting for the GIL.
_GRACE = 0.01
# Bulk work is kept off a plan that is this many times slower than another. The CPU would add little
# to a GPU's rate, and would take the cores that keep the GPU fed, and those that answer queries.
_HOPELESS = 8
_BULK_TOKENS = 4096


def route(plans: Sequence[Plan], batch: Batch, now: float) -> Plan:
    if batch.token_count >= _BULK_TOKENS and len(plans) > 1:
        paces = {plan: _pace(plan, batch, now) for plan in plans}
        plans = [plan for plan in plans if paces[plan] <= _HOPELESS * min(paces.values())]
    if len(plans) == 1:
        return plans[0]
    # In a steady stream, any device would be warm if the stream went to it. Judging each by its own
    # idleness would hold the stream to the one that it happened to start on.
    idle = True
    for plan in plans:
        if now - plan.last_ended < IDLE_SECONDS or plan.stages[0].station.running:
            idle = False
    best, soonest = plans[0], float("inf")
    for plan in plans:
        if (finish := finish_time(plan, batch, now, idle)) < soonest:
            best, soonest = plan, finish
    return best


def finish_time(plan: Plan, batch: Batch, now: float, idle: bool = False) -> float:
    """When `batch` would be answered if it joined the plan's queue now, plus what it suspends."""
    queue = plan.queue(batch)
    runs, tokens, sequences = _as_runs(
        plan, queue.tokens + batch.token_count, queue.sequences + batch.sequence_count
    )
    at, pace, suspended = now, 0.0, 0.0
    for stage in plan.stages:
        station = stage.station
        if station.running or station.queues or station.arrived:
            at = max(at, free_time(station, now) + _ahead(station, queue, runs, now))
        compute, link = stage.cost.estimate(tokens, sequences, now)
        at += station.contention.delay + compute + link
        if station.would_suspend():
            at += station.turn_left()
            suspended += runs * (compute + link)
        if idle:
            at += stage.cost.wake.get(now)
        if runs > 1:
            pace = max(pace, compute, link)
    return at + (runs - 1) * pace + suspended


def free_time(station: Station, now: float) -> float:
    """When the runs that it has will be done. One that is overdue may take as long again."""
    if not station.running:
        return now
    return max(now + _overdue(station, now), station.running[-1].due)


def _overdue(station: Station, now: float) -> float:
    late = now - station.running[0].due if station.running else 0.0
    return late if late > _GRACE else 0.0


def _pace(plan: Plan, batch: Batch, now: float) -> float:
    """The seconds that `batch` would take of the plan's busiest station."""
    runs, tokens, sequences = _as_runs(plan, batch.token_count, batch.sequence_count)
    return runs * max(
        stage.station.contention.delay
        + _overdue(stage.station, now)
        + max(stage.cost.estimate(tokens, sequences, now))
        for stage in plan.stages
    )


def _ahead(station: Station, own: Queue, turns: int, now: float) -> float:
    """Seconds of other work that the station will start before `own` has had so many turns."""
    seconds = 0.0
    for run in station.arrived:
        seconds += max(run.stage.cost.estimate(run.tokens, run.sequences, now))
    for queue in station.queues:
        if queue is not own and queue.pieces:
            runs, tokens, sequences = _as_runs(queue.plan, queue.tokens, queue.sequences)
            its_turns = min(runs, turns - (queue.served > own.served))
            seconds += its_turns * max(queue.plan.stages[0].cost.estimate(tokens, sequences, now))
    return seconds


def _as_runs(plan: Plan, tokens: int, sequences: int) -> tuple[int, int, int]:
    """How many runs that much makes, and the tokens and sequences of an average one."""
    if tokens <= plan.max_tokens and sequences <= plan.max_sequences:
        return 1, tokens, sequences
    runs = max(-(-tokens // plan.max_tokens), -(-sequences // plan.max_sequences))
    return runs, -(-tokens // runs), -(-sequences // runs)
