"""crosslane under several requests at once. This runs in a worker, through the public API."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from threading import Event

import numpy as np

from benchmarks.generation.contestants import SHORT_PROMPT, Prompts, Setup, load
from benchmarks.models import Checkpoint
from benchmarks.pipeline.driver import drive, poisson
from benchmarks.prose import Prose

ONLINE_SHARE = 0.2  # of the time, beside offline work
_MIXED_SHARE = 0.1  # of the time, for each kind of request
_QUESTION, _ANSWER = 32, 16  # tokens of an online request
_PAUSE = 0.05  # seconds between two of them
_DOCUMENTS = 4  # of a rerank


class Loads:
    def open(self, setup: Setup, sequences: int) -> None:
        self._tokens, self._sequences = setup.tokens, sequences
        self._model = load(setup)
        self._prompts, self._bulk_prompts = Prompts(setup.decoder), Prompts(setup.decoder, 1)
        self._ask()

    def together(self, sequences: int, priority: str = "online") -> float:
        """Seconds for each token, while so many sequences generate."""

        async def answers() -> list:
            return await asyncio.gather(*(self._answer(priority) for _ in range(sequences)))

        start = time.perf_counter()
        tokens = sum(len(answer.token_ids) for answer in asyncio.run(answers()))
        return (time.perf_counter() - start) / max(tokens, 1)

    def latencies(self, requests: int, busy: bool) -> tuple[float, float]:
        """The median seconds to the first token, and for each later one."""
        with self._flood(self._sequences if busy else 0):
            times = []
            for _ in range(requests):
                time.sleep(_PAUSE)
                times.append(self._ask())
        firsts, others = zip(*times, strict=True)
        return median(firsts), median([each for each in others if each] or [0.0])

    def offline(self, shared: bool) -> tuple[float, float]:
        """Seconds for each offline token, and the share of that time that online work ran."""
        done, online = Event(), 0.0

        def interrupt() -> None:
            nonlocal online
            while shared and not done.is_set():
                online += (spent := _seconds(self._ask))
                done.wait(spent * (1 / ONLINE_SHARE - 1))

        with ThreadPoolExecutor(1) as pool:
            start, interrupting = time.perf_counter(), pool.submit(interrupt)
            try:
                cost = self.together(self._sequences, "offline")
            finally:
                done.set()
            interrupting.result()
        return cost, online / (time.perf_counter() - start)

    def mixed(
        self, embedder: Checkpoint, reranker: Checkpoint, threads: int, seconds: float
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each kind's latencies alone, and on the same schedule beside the others."""
        import crosslane

        embeds, reranks = (
            crosslane.load(each.folder, self._model.device, threads=threads)
            for each in (embedder, reranker)
        )
        query, *documents = Prose(embedder.tokenizer(), "mixed").write([16] + [64] * _DOCUMENTS)
        calls = {
            "embed": lambda: embeds.embed([query]),
            "rerank": lambda: reranks.rerank(query, documents),
            "chat": lambda: self._model.generate(self._prompts(_QUESTION), _ANSWER),
        }
        schedules = {}
        for seed, (kind, call) in enumerate(calls.items()):
            rate = _MIXED_SHARE / min(_seconds(call) for _ in range(3))
            schedules[kind] = poisson(rate, max(int(rate * seconds), 2), seed)

        def run(*kinds: str) -> dict[str, np.ndarray]:
            arrivals = sorted((at, kind) for kind in kinds for at in schedules[kind])
            times, order = map(np.array, zip(*arrivals, strict=True))
            latency = drive(lambda index: calls[order[index]](), times.tolist()).latency
            return {kind: latency[order == kind] for kind in kinds}

        beside = run(*calls)
        return {kind: (run(kind)[kind], beside[kind]) for kind in calls}

    def _answer(self, priority: str):
        prompt = self._bulk_prompts(SHORT_PROMPT)
        return self._model.agenerate(prompt, self._tokens, priority=priority)

    def _ask(self) -> tuple[float, float]:
        """The seconds to the first token, and for each later one: 0 if there was none."""
        prompt, start = self._prompts(_QUESTION), time.perf_counter()
        pieces = [(time.perf_counter(), piece) for piece in self._model.stream(prompt, _ANSWER)]
        later = sum(len(piece.token_ids) for _, piece in pieces[1:])
        return pieces[0][0] - start, (pieces[-1][0] - pieces[0][0]) / later if later else 0.0

    @contextmanager
    def _flood(self, sequences: int) -> Iterator[None]:
        """Meanwhile, so many offline sequences are always under way."""
        done = Event()

        async def one() -> None:
            while True:
                await self._answer("offline")

        async def all_() -> None:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one()) for _ in range(sequences)]
                await asyncio.to_thread(done.wait)
                for task in tasks:
                    task.cancel()

        with ThreadPoolExecutor(1) as pool:
            flooding = pool.submit(asyncio.run, all_())
            try:
                yield
            finally:
                done.set()
            flooding.result()


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
