"""How a call waits: by blocking its thread, or by yielding to its event loop.

Every call is written once, as a coroutine. `blocking` makes its other form, in which the waits
below block and never yield, so that the coroutine ends in one step with no event loop.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial, wraps
from threading import TIMEOUT_MAX, Lock, local
from typing import Any, ParamSpec, TypeVar
from weakref import ref

from crosslane.scheduling import Request
from crosslane.scheduling.work import NEVER

P = ParamSpec("P")
T = TypeVar("T")


class _Mailbox:
    """Wakes an event loop once for all of its callers in a batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = ref(loop)
        self._futures: deque[asyncio.Future[None]] = deque()
        self._rung = False

    def post(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
                future.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._rung = False
        while self._futures:
            _wake(self._futures.popleft())


class _ThreadState(local):
    blocking = False
    mailbox: _Mailbox | None = None


this_thread = _ThreadState()


def blocking(call: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of `aname`, as `name`."""

    @wraps(call)
    def block(*args: P.args, **options: P.kwargs) -> T:
        steps, before = call(*args, **options), this_thread.blocking
        try:
            this_thread.blocking = True
            steps.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            this_thread.blocking = before
        raise AssertionError("a blocking call yielded")

    block.__name__ = call.__name__.removeprefix("a")
    block.__qualname__ = call.__qualname__.removesuffix(call.__name__) + block.__name__
    return block


async def until_settled(request: Request) -> None:
    """Return once it is, or at its deadline."""
    left = request.deadline - time.monotonic()
    if this_thread.blocking:
        (lock := Lock()).acquire()
        request.on_settled = lock.release
        if not request.settled:
            lock.acquire(timeout=min(max(left, 0), TIMEOUT_MAX) if left < NEVER else -1)
        return
    loop, mailbox = asyncio.get_running_loop(), this_thread.mailbox
    if mailbox is None or mailbox.loop() is not loop:
        mailbox = this_thread.mailbox = _Mailbox(loop)
    future = loop.create_future()
    request.on_settled = partial(mailbox.post, future)
    if request.settled:
        return
    timer = loop.call_later(left, _wake, future) if left < NEVER else None
    try:
        await future
    finally:
        if timer is not None:
            timer.cancel()


async def aside(deadline: float, work: Callable[[], T]) -> T:
    """Do what would hold up an event loop. Raises TimeoutError if the loop waits too long."""
    if this_thread.blocking:
        return work()
    async with asyncio.timeout(deadline - time.monotonic() if deadline < NEVER else None):
        return await asyncio.to_thread(work)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
