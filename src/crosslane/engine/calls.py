"""One call's dealings with the engine: admission, its requests, its deadline, and leaving."""

import time
from asyncio import CancelledError
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from crosslane.engine import courtesy, waiting
from crosslane.engine.deployment import Deployment
from crosslane.engine.dispatch import ENGINE
from crosslane.errors import DeadlineError
from crosslane.program import Batch, Floats
from crosslane.scheduling import Plan, Request
from crosslane.scheduling.work import NEVER

T = TypeVar("T")


class Call:
    """Results come back in the order of the batches. Leaving the context drops what is left."""

    __slots__ = ("_admitted", "_plans", "computed", "deadline", "deployment", "pending", "plan")

    def __init__(
        self, deployment: Deployment, deadline: float = NEVER, plans: Sequence[Plan] = ()
    ) -> None:
        self.deployment, self.deadline = deployment, deadline
        self._plans = plans or deployment.plans
        self.pending: list[Request] = []
        self.plan: Plan | None = None  # that gave the last rows
        self.computed = 0.0  # the seconds of the runs that gave them all
        self._admitted = False

    def __enter__(self) -> Self:
        if self.deployment.is_offline:
            courtesy.begin(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self.pending:
            _leave(self.pending, error)
        if self.deployment.is_offline:
            courtesy.end(self)

    def admit(self) -> None:
        """A call is refused only once: one that has begun is finished."""
        if not self._admitted:
            self.deployment.admit()
            self._admitted = True

    async def ask(self, batch: Batch, is_alone: bool = False) -> Floats:
        """The whole of a call that is one batch. It needs no context."""
        deployment = self.deployment
        self.admit()
        deployment.check(batch)
        request = Request(batch, self._plans, deployment.fallbacks, self.deadline)
        try:
            waiting.submit(request, is_all=True, is_alone=is_alone)
            if not request.settled:
                await waiting.until_settled(request)
            return self._rows(request)
        except BaseException as error:
            _leave([request], error)
            raise

    def submit(self, batches: list[Batch], is_all: bool) -> None:
        deployment, deadline = self.deployment, self.deadline
        self.admit()
        for batch in batches:
            deployment.check(batch)  # here, so that it cannot fail those whom it is merged with
            request = Request(batch, self._plans, deployment.fallbacks, deadline)
            self.pending.append(request)
            waiting.submit(request, is_all and len(batches) == 1)

    async def collect(self) -> Floats:
        request = self.pending[0]
        if not request.settled:
            await waiting.until_settled(request)
        rows = self._rows(request)
        del self.pending[0]
        return rows

    async def aside(self, work: Callable[[], T]) -> T:
        """Work that is long enough to keep off an event loop, and to refuse before it starts."""
        self.admit()
        try:
            if time.monotonic() < self.deadline:
                return await waiting.aside(self.deadline, work, self.deployment.is_offline)
        except TimeoutError:
            pass
        raise self._late()

    def result_of(self, future: Future[T]) -> T:
        """Wait for it, inside `aside`."""
        try:
            return future.result(
                self.deadline - time.monotonic() if self.deadline < NEVER else None
            )
        finally:
            future.cancel()

    def _rows(self, request: Request) -> Floats:
        if request.settled and request.error is None:
            assert request.rows is not None
            self.plan, self.computed = request.plan, self.computed + request.computed
            return request.rows
        if request.error is None or isinstance(request.error, DeadlineError):
            raise self._late()
        raise request.error

    def _late(self) -> DeadlineError:
        return DeadlineError(
            f"{self.deployment.name} did not answer within the timeout; allow more time, or send "
            "it less"
        )


def _leave(requests: list[Request], why: BaseException | None) -> None:
    if not isinstance(why, GeneratorExit):
        ENGINE.withdraw(requests, interrupted=not isinstance(why, Exception | CancelledError))
        return
    # The garbage collector is closing a forgotten call, perhaps while this thread holds the
    # engine's lock. The scheduler drops what is late.
    for request in requests:
        request.deadline = -NEVER


async def arun_batch(
    deployment: Deployment, batch: Batch, plan: Plan | None = None
) -> list[Floats]:
    """From ids to the rows of each full batch of them, by the router's choice or by one plan."""
    call = Call(deployment, plans=[plan] if plan else ())
    parts = batch.split(deployment.max_tokens, deployment.max_sequences)
    if len(parts) == 1 and not deployment.is_offline:
        return [await call.ask(batch)]
    with call:
        call.submit(parts, is_all=True)
        return [await call.collect() for _ in range(len(call.pending))]


run_batch = waiting.blocking(arun_batch)
