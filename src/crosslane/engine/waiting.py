"""How a call waits: by blocking its thread, or by yielding to its event loop.

Every call is written once, as a coroutine. `blocking` makes its other form, in which the waits
below block and never yield, so that the coroutine ends in one step with no event loop.
"""

import asyncio
import os
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial, wraps
from queue import Empty, SimpleQueue
from threading import local
from typing import Any, ParamSpec, Protocol, TypeVar
from weakref import ref

from crosslane.engine.dispatch import ENGINE
from crosslane.scheduling import Request
from crosslane.scheduling.work import NEVER

P = ParamSpec("P")
T = TypeVar("T")

# Seconds. A shorter run is done on the event loop itself: a thread takes about as long to wake.
LONGEST_ON_LOOP = 0.001


class Awaited(Protocol):
    deadline: float
    on_settled: Callable[[], object] | None

    @property
    def settled(self) -> bool: ...


class _Mailbox:
    """Carries an event loop's requests to the engine, and their answers back, many at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = ref(loop)
        self._last: Request | None = None  # of those that wait to be launched
        self._futures: deque[asyncio.Future[None]] = deque()
        self._rung = False

    def send(self, request: Request) -> None:
        """All that the loop sends in one turn is launched together, in its next."""
        ENGINE.enqueue(request)
        if self._last is None:
            asyncio.get_running_loop().call_soon(self._launch)
        self._last = request

    def post(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
                future.get_loop().call_soon_threadsafe(self._deliver)

    def _launch(self) -> None:
        last, self._last = self._last, None
        assert last is not None
        self._rung = True  # the loop is awake
        try:
            ENGINE.launch(last, LONGEST_ON_LOOP)
        finally:
            self._deliver()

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

    return _renamed(block)


def blocking_stream(call: Callable[P, AsyncGenerator[T]]) -> Callable[P, Generator[T]]:
    """The same for a call that gives an async generator, of anything but None."""

    @blocking
    async def advance(items: AsyncGenerator[T], close: bool) -> T | None:
        # Or an event loop that is running on this thread would adopt it, and close it as it ends.
        hooks = sys.get_asyncgen_hooks()
        try:
            sys.set_asyncgen_hooks(None, None)
            return await (items.aclose() if close else anext(items, None))
        finally:
            sys.set_asyncgen_hooks(*hooks)

    def each_of(items: AsyncGenerator[T]) -> Generator[T]:
        try:
            while (item := advance(items, close=False)) is not None:
                yield item
        finally:
            advance(items, close=True)

    @wraps(call)
    def block(*args: P.args, **options: P.kwargs) -> Generator[T]:
        return each_of(call(*args, **options))

    return _renamed(block)


def _renamed(block: Callable[P, T]) -> Callable[P, T]:
    name = block.__name__.removeprefix("a")
    block.__qualname__ = block.__qualname__.removesuffix(block.__name__) + name
    block.__name__ = name
    return block


def submit(request: Request, is_all: bool, is_alone: bool = False) -> None:
    """`is_all` says that the caller has nothing else to do until it is answered.

    `is_alone` says that its event loop has no more to send, so there is no company to wait for.
    """
    if not is_all:
        ENGINE.submit(request, may_run=False)
    elif this_thread.blocking:
        # A thread that is running a batch cannot leave at a deadline.
        ENGINE.submit(request, may_run=request.deadline == NEVER)
    elif is_alone:
        ENGINE.enqueue(request)
        ENGINE.launch(request, LONGEST_ON_LOOP)
    else:
        _mailbox(asyncio.get_running_loop()).send(request)


async def until_settled(request: Awaited) -> None:
    """Return once it is, or at its deadline."""
    left = request.deadline - time.monotonic()
    if this_thread.blocking:
        bell: SimpleQueue[None] = SimpleQueue()  # which, unlike a lock, may be rung twice
        request.on_settled = partial(bell.put, None)
        if not request.settled:
            with suppress(Empty):
                bell.get(timeout=max(left, 0) if left < NEVER else None)
        return
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    request.on_settled = partial(_mailbox(loop).post, future)
    if request.settled:
        return
    timer = loop.call_later(left, _wake, future) if left < NEVER else None
    try:
        await future
    finally:
        if timer is not None:
            timer.cancel()


async def aside(deadline: float, work: Callable[[], T], offline: bool) -> T:
    """Do what would hold up an event loop. Raises TimeoutError if the loop waits too long."""
    if this_thread.blocking:
        return work()
    async with asyncio.timeout(deadline - time.monotonic() if deadline < NEVER else None):
        threads = _offline_threads(os.getpid()) if offline else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)


@cache
def _offline_threads(_process: int) -> ThreadPoolExecutor:
    """Apart from the loop's own, where a query would queue behind them. A child makes new ones."""
    return ThreadPoolExecutor(2, "crosslane offline")


def _mailbox(loop: asyncio.AbstractEventLoop) -> _Mailbox:
    mailbox = this_thread.mailbox
    if mailbox is None or mailbox.loop() is not loop:
        mailbox = this_thread.mailbox = _Mailbox(loop)
    return mailbox


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
