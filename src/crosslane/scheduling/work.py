"""The nouns of scheduling.

A caller's *request* is routed to a *plan*, in one or more *pieces*. Pieces wait in the plan's
*queues*, and are merged into a *run*. A run goes through the plan's *stages* in turn, each of which
is a lane on a *station*: a device that the lanes of every model share.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crosslane.program import Batch, Floats, Timing
from crosslane.scheduling.contention import Contention
from crosslane.scheduling.cost import Cost

NEVER = math.inf


@dataclass(eq=False, slots=True)
class Station:
    name: str
    ports: int  # how many runs it takes at once
    lead: float = NEVER  # it takes another only if those will be done this soon
    hosts: bool = True  # a caller may do its own run. It could not leave one that is suspended.
    would_suspend: Callable[[], bool] = bool  # whether a run here would stop offline work
    turn_left: Callable[[], float] = float  # and if so, how long it would first wait for that
    running: list["Run"] = field(default_factory=list)
    arrived: deque["Run"] = field(default_factory=deque)  # from an earlier stage
    queues: list["Queue"] = field(default_factory=list)  # those with work that starts here
    probes: dict["Plan", float] = field(default_factory=dict)  # and when each is due
    contention: Contention = field(default_factory=Contention)
    last_ended: float = -NEVER
    busy: float = 0.0  # the seconds that its runs have taken, suspensions included

    def deferral(self) -> float:
        return self.turn_left() if self.would_suspend() else 0.0

    def count(self, timing: Timing) -> None:
        self.busy += max(timing.ended - max(timing.started, self.last_ended), 0.0)
        self.last_ended = max(self.last_ended, timing.ended)

    def has_room(self, now: float) -> bool:
        running = self.running
        return not running or (len(running) < self.ports and running[-1].due - now <= self.lead)


@dataclass(frozen=True, eq=False, slots=True)
class Stage:
    station: Station
    cost: Cost
    lane: Any  # the engine's to run


@dataclass(eq=False, slots=True)
class Plan:
    name: str
    stages: tuple[Stage, ...]
    max_tokens: int
    max_sequences: int
    queues: dict[tuple[int, bool], "Queue"] = field(default_factory=dict)
    queued_tokens: int = 0
    fault: str | None = None  # why it is out of use
    backoff: float = 0.0  # until it is tried again
    relieved_at: float = -NEVER  # when it last took a query in place of a contended GPU
    ready_until: float = -NEVER  # its lane should stand by for the next
    batches: int = 0  # that it has run for callers
    last_ended: float = -NEVER
    retired: bool = False  # its model is closed or dropped, so no more probes are made

    def queue(self, batch: Batch) -> "Queue":
        """Short pieces queue apart from long ones, so as not to wait behind or inside them."""
        key = batch.pool_from, 32 * batch.token_count > self.max_tokens
        return self.queues.get(key) or self.queues.setdefault(key, Queue(self))


class Request:
    """One batch of a caller's. It is settled once: with `rows`, with `error`, or by leaving."""

    __slots__ = (
        "batch",
        "company",
        "computed",
        "deadline",
        "error",
        "fallbacks",
        "on_settled",
        "pieces",
        "plan",
        "plans",
        "rows",
        "settled",
        "submitted",
        "unanswered",
    )

    def __init__(
        self,
        batch: Batch,
        plans: Sequence[Plan],
        fallbacks: Sequence[Plan] = (),
        deadline: float = NEVER,
    ) -> None:
        self.batch, self.plans, self.fallbacks, self.deadline = batch, plans, fallbacks, deadline
        self.submitted = 0.0
        self.pieces: list[Piece] = []
        self.company: Sequence[Piece] = ()  # that its caller is running
        self.unanswered = batch.sequence_count
        self.plan: Plan | None = None  # that ran its last piece
        self.computed = 0.0  # the seconds of the runs that it was in
        self.settled = False
        self.rows: Floats | None = None
        self.error: BaseException | None = None
        self.on_settled: Callable[[], object] | None = None

    def answer(self, first: int, rows: Floats) -> None:
        count = self.batch.sequence_count
        if len(rows) == count:
            self.rows = rows
        else:
            if self.rows is None:
                self.rows = np.empty((count, rows.shape[1]), np.float32)
            self.rows[first : first + len(rows)] = rows
        self.unanswered -= len(rows)


@dataclass(eq=False, slots=True)
class Piece:
    request: Request
    batch: Batch
    first: int  # of the request's sequences
    queue: "Queue"
    failed_on: tuple[Plan, ...]


@dataclass(eq=False, slots=True)
class Queue:
    plan: Plan
    pieces: dict[Piece, None] = field(default_factory=dict)  # in order, and quick to leave
    tokens: int = 0
    sequences: int = 0
    open_up_to: int = 0  # tokens, within which more may join it with no new routing
    served: int = 0  # the scheduler's count of runs, when it last gave one

    def add(self, piece: Piece) -> None:
        if not self.pieces and self not in (queues := self.plan.stages[0].station.queues):
            queues.append(self)
        self.plan.queued_tokens += piece.batch.token_count
        self.tokens += piece.batch.token_count
        self.sequences += piece.batch.sequence_count
        self.pieces[piece] = None

    def discard(self, piece: Piece) -> None:
        if self.pieces.pop(piece, self) is None:
            self.plan.queued_tokens -= piece.batch.token_count
            self.tokens -= piece.batch.token_count
            self.sequences -= piece.batch.sequence_count
        if not self.pieces:
            self.tokens = self.sequences = self.open_up_to = 0
            if self in (queues := self.plan.stages[0].station.queues):
                queues.remove(self)

    def recount(self) -> None:
        """After an interrupt, which may have come halfway through a change."""
        self.tokens = sum(piece.batch.token_count for piece in self.pieces)
        self.sequences = sum(piece.batch.sequence_count for piece in self.pieces)
        self.plan.queued_tokens = sum(queue.tokens for queue in self.plan.queues.values())
        queues = self.plan.stages[0].station.queues
        if not self.pieces:
            self.open_up_to = 0
            if self in queues:
                queues.remove(self)


@dataclass(eq=False, slots=True)
class Run:
    """One batch on its way through a plan. With no pieces it is a probe, which only times it."""

    plan: Plan
    pieces: list[Piece]
    tokens: int
    sequences: int
    step: int = 0
    due: float = 0.0  # when its stage should end
    computed: float = 0.0  # seconds, in its stages so far
    host: Request | None = None  # whose caller runs it, in place of one of the engine's threads
    carried: Any = None  # the engine's, from one stage to the next

    @property
    def stage(self) -> Stage:
        return self.plan.stages[self.step]
