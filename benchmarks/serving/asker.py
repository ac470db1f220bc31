"""The query client."""

import gc
import time
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

from benchmarks.pipeline.driver import drive
from benchmarks.pipeline.rig import spread
from benchmarks.preemption.rounds import SETTLING
from benchmarks.serving.samples import Timed, few
from benchmarks.serving.wire import PING, Address, Connection, Reply, Request, embeddings
from benchmarks.workloads import QUERY_LENGTH

WARMING = 5  # calls at the start of a block that are not timed
_CONNECTIONS = 32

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
        with ExitStack() as stack:
            free = deque(
                stack.enter_context(closing(Connection(address))) for _ in range(_CONNECTIONS)
            )
            for connection in free:  # so that it has been accepted
                connection.exchange(PING)

            def ask(index: int) -> Reply:
                connection = free.popleft()  # in rotation, so that none is idle for long
                reply = connection.exchange(requests[index].data)
                free.append(connection)
                return reply

            load = drive(ask, schedule, threads=_CONNECTIONS)
        first = bisect(schedule, SETTLING)
        timed = _read(load.latency[first:].tolist(), requests[first:], load.answers[first:])
        timed.lateness = load.lateness[first:].tolist()
        timed.window = load.origin + SETTLING, load.origin + schedule[-1]
        return timed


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


def _read(latency: list[float], requests: list[Request], replies: list[Reply]) -> Timed:
    for request, reply in zip(requests, replies, strict=True):
        reply.require(request, "online")
    vectors = few(replies[index].vectors(requests[index]) for index in spread(len(replies)))
    lanes = Counter(reply.headers["x-lane"] for reply in replies)
    return Timed(latency, vectors, [reply.timings for reply in replies], lanes)
