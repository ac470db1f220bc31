"""The soak's client: a mix of requests, each on a connection of its own."""

import asyncio
import random
import resource
import time
from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple

from benchmarks import BenchmarkError, explain
from benchmarks.models import Checkpoint
from benchmarks.pipeline.driver import poisson
from benchmarks.prose import Prose
from benchmarks.serving.samples import Vectors, few
from benchmarks.serving.wire import END_OF_HEAD, Address, Reply, Request, body_length, embeddings
from benchmarks.workloads import MEAN_LENGTH, QUERY_LENGTH, mixed_lengths

ANSWERED, REFUSED, UNANSWERED = "200", "429", "unanswered after the drain"
# How many requests there are of each number of inputs. The last two sizes are offline.
MIX = {1: 200, 8: 12, 64: 10, 256: 2}
_CLIENTS = 8  # that measure the capacity


class Fate(NamedTuple):
    inputs: int
    tokens: int
    due: float
    sent: float
    ended: float
    outcome: str  # ANSWERED, REFUSED, or what went wrong


class Flood:
    """Each public method is one request."""

    def open(self, checkpoint: Checkpoint, address: Address) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        prose, self._address, self._deck = Prose(checkpoint.tokenizer(), "soak"), address, []
        for inputs, count in MIX.items():
            for seed in range(count):
                lengths = [QUERY_LENGTH] if inputs == 1 else mixed_lengths(inputs, seed)
                tokens = QUERY_LENGTH if inputs == 1 else inputs * MEAN_LENGTH
                self._deck.append(embeddings(prose.write(lengths), tokens))
        random.Random(0).shuffle(self._deck)
        self._last: dict[int, tuple[Request, Reply]] = {}  # of each size
        self._waiting: dict[asyncio.Task[Fate], tuple[Request, float]] = {}
        self._fates: list[Fate] = []
        self._runner = asyncio.Runner()

    def capacity(self, seconds: float) -> float:
        """Tokens a second, in a closed loop."""
        self._runner.run(self._closed_loop(0))  # to start the helpers
        return self._runner.run(self._closed_loop(seconds))

    def offer(self, rate: float, seconds: float, drain_rate: float, grace: float) -> list[Fate]:
        """Send `rate` tokens a second at random, whatever comes back.

        Then wait as long as the tokens still unanswered take at `drain_rate`, and `grace` more.
        """
        per_second = rate * len(self._deck) / sum(request.tokens for request in self._deck)
        schedule = poisson(per_second, int(2 * per_second * seconds) + 100, 0)
        self._runner.run(self._open_loop(at for at in schedule if at < seconds))
        owed = sum(request.tokens for request, _ in self._waiting.values())
        return self._runner.run(self._drain(owed / drain_rate + grace))

    def vectors(self) -> Vectors:
        return few(few([reply.vectors(request)]) for request, reply in self._last.values())

    def close(self) -> None:
        self._runner.close()

    async def _closed_loop(self, seconds: float) -> float:
        requests, began = cycle(self._deck), time.monotonic()

        async def keep_asking() -> int:
            """It stops after an offline request, so that a run of no length has some."""
            tokens = 0
            while True:
                fate = await self._ask(next(requests), time.monotonic())
                if fate.outcome == REFUSED:  # the limits have been set very low
                    await asyncio.sleep(0.05)
                elif fate.outcome != ANSWERED:
                    raise BenchmarkError(f"while the capacity was measured: {fate.outcome}")
                tokens += fate.tokens * (fate.outcome == ANSWERED)
                if fate.ended >= began + seconds and fate.inputs >= 64:
                    return tokens

        clients = (keep_asking() for _ in range(_CLIENTS if seconds else 1))
        return sum(await asyncio.gather(*clients)) / (time.monotonic() - began)

    async def _open_loop(self, schedule: Iterable[float]) -> None:
        def record(task: asyncio.Task[Fate]) -> None:
            del self._waiting[task]
            if not task.cancelled():
                self._fates.append(task.result())

        origin = time.monotonic()
        for at, request in zip(schedule, cycle(self._deck)):
            await asyncio.sleep(origin + at - time.monotonic())
            task = asyncio.create_task(self._ask(request, origin + at))
            self._waiting[task] = request, origin + at
            task.add_done_callback(record)

    async def _drain(self, seconds: float) -> list[Fate]:
        if self._waiting:
            await asyncio.wait([*self._waiting], timeout=seconds)
        now, left = time.monotonic(), self._waiting.values()
        lost = [Fate(len(r.texts), r.tokens, due, due, now, UNANSWERED) for r, due in left]
        return self._fates + lost

    async def _ask(self, request: Request, due: float) -> Fate:
        sent = time.monotonic()
        try:
            reply = await _exchange(self._address, request.data)
            if (result := outcome(request, reply)) == ANSWERED:
                self._last[len(request.texts)] = request, reply
        except Exception as error:
            result = explain(error)
        return Fate(len(request.texts), request.tokens, due, sent, time.monotonic(), result)


def outcome(request: Request, reply: Reply) -> str:
    if reply.status == 429:
        has_delay = reply.headers.get("retry-after", "").isdecimal()
        return REFUSED if has_delay else "429 with no Retry-After"
    try:
        reply.require(request)
    except BenchmarkError as error:
        return str(error)
    return ANSWERED


async def _exchange(address: Address, data: bytes) -> Reply:
    reader, writer = await asyncio.open_connection(*address)
    try:
        writer.write(data)
        head = (await reader.readuntil(END_OF_HEAD)).removesuffix(END_OF_HEAD)
        return Reply(head, await reader.readexactly(body_length(head)))
    finally:
        writer.close()
