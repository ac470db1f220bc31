"""The query client."""

import gc
import json
import time
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Event
from typing import TypeVar

from benchmarks import BenchmarkError
from benchmarks.pipeline.driver import Load, drive
from benchmarks.pipeline.rig import spread
from benchmarks.preemption.rounds import SETTLING, Window
from benchmarks.serving.samples import Timed, few
from benchmarks.serving.wire import PING, Address, Connection, Reply, Request, embeddings
from benchmarks.workloads import QUERY_LENGTH

WARMING = 5  # calls at the start of a block that are not timed
_CONNECTIONS = 32
_LOOK_EVERY = 0.1  # seconds

_In, _Out = TypeVar("_In"), TypeVar("_Out")


class Asker:
    """Each public method is one request. A server drops idle connections, so each has new ones."""

    def open(self) -> None:
        gc.disable()  # its pauses would count as the server's

    def block(self, address: Address, texts: list[str], pause: float) -> Timed:
        requests = [embeddings([text], QUERY_LENGTH) for text in texts]
        with closing(Connection(address)) as connection:
            latency, replies = in_turn(connection.exchange, [r.data for r in requests], pause)
        return _read(latency, requests[WARMING:], replies)

    def pings(self, address: Address, count: int, pause: float) -> Timed:
        with closing(Connection(address)) as connection:
            latency, replies = in_turn(connection.exchange, [PING] * count, pause)
        for reply in replies:
            reply.require_ok()
        return Timed(latency)

    def at_random(self, address: Address, texts: list[str], schedule: list[float]) -> Timed:
        requests = [embeddings([text], QUERY_LENGTH) for text in texts]
        with _asking(address, requests) as ask:
            load = drive(ask, schedule, threads=_CONNECTIONS)
        timed = _part(load, requests, slice(bisect(schedule, SETTLING), None))
        timed.window = load.origin + SETTLING, load.origin + schedule[-1]
        return timed

    def during(
        self, address: Address, texts: list[str], schedule: list[float], notice: Path
    ) -> Timed:
        """Ask until a window is announced at `notice`, and give those that were due within it."""
        requests, over = [embeddings([text], QUERY_LENGTH) for text in texts], Event()

        def watch() -> None:
            deadline = time.monotonic() + schedule[-1]
            while not notice.exists() and time.monotonic() < deadline:
                time.sleep(_LOOK_EVERY)
            over.set()

        with _asking(address, requests) as ask:
            load = drive(
                lambda index: over.is_set() or ask(index),
                schedule,
                watch,
                sleep=lambda seconds: None if over.is_set() else time.sleep(seconds),
                threads=_CONNECTIONS,
            )
        start, end = json.loads(notice.read_text())
        first, last = (bisect(schedule, edge - load.origin) for edge in (start, end))
        if True in load.answers[first:last]:  # or the worst of them would go uncounted
            raise BenchmarkError("the queries fell so far behind that some were never sent")
        timed = _part(load, requests, slice(first, last))
        timed.window = start, end
        return timed


def announce(notice: Path, window: Window) -> None:
    """End `Asker.during`, from another process."""
    (draft := notice.with_suffix(".draft")).write_text(json.dumps(window))
    draft.rename(notice)


def in_turn(
    call: Callable[[_In], _Out], arguments: Sequence[_In], pause: float
) -> tuple[list[float], list[_Out]]:
    """The seconds that each call took, and its answer, less those that warm up."""
    latency, answers = [], []
    for index, argument in enumerate(arguments):
        if pause and index >= WARMING:
            time.sleep(pause)
        start = time.perf_counter()
        answer = call(argument)
        latency.append(time.perf_counter() - start)
        answers.append(answer)
    return latency[WARMING:], answers[WARMING:]


@contextmanager
def _asking(address: Address, requests: list[Request]) -> Iterator[Callable[[int], Reply]]:
    with ExitStack() as stack:
        free = deque(stack.enter_context(closing(Connection(address))) for _ in range(_CONNECTIONS))
        for connection in free:  # so that it has been accepted
            connection.exchange(PING)

        def ask(index: int) -> Reply:
            connection = free.popleft()  # in rotation, so that none is idle for long
            reply = connection.exchange(requests[index].data)
            free.append(connection)
            return reply

        yield ask


def _part(load: Load, requests: list[Request], part: slice) -> Timed:
    timed = _read(load.latency[part].tolist(), requests[part], load.answers[part])
    timed.lateness = load.lateness[part].tolist()
    return timed


def _read(latency: list[float], requests: list[Request], replies: list[Reply]) -> Timed:
    for request, reply in zip(requests, replies, strict=True):
        reply.require(request, "online")
    vectors = few(replies[index].vectors(requests[index]) for index in spread(len(replies)))
    lanes = Counter(reply.headers["x-lane"] for reply in replies)
    return Timed(latency, vectors, [reply.timings for reply in replies], lanes)
