"""The rate of queries from many concurrent callers, each of which sends one at a time."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from statistics import median
from threading import Barrier

from benchmarks.pipeline import Outcome
from benchmarks.pipeline.rig import Rig, counting_routes, show_routes
from benchmarks.pipeline.targets import ASYNC_RATE
from benchmarks.results import Figure, Unit
from crosslane import Model
from crosslane.program import Floats

_CALLERS = 128
_WARM_UP = 0.25  # of the time of a round

# How many queries a caller made, and the last of them with its answer.
_Tally = tuple[int, str, Floats]


def measure(rig: Rig) -> Outcome:
    model, seconds = rig.routed, rig.options.seconds
    supplies = [cycle(rig.queries[caller::_CALLERS]) for caller in range(_CALLERS)]
    figures = {}
    for name, crowd in ((ASYNC_RATE, _tasks), ("threads", _threads)):
        figures[name] = figure = Figure(unit=Unit.PER_SECOND)
        crowd(model, supplies, seconds * _WARM_UP)
        routes: Counter[str] = Counter()
        total = 0
        for _ in range(rig.options.rounds):
            with counting_routes(model, routes):
                wall, tallies = crowd(model, supplies, seconds)
            total += (queries := sum(count for count, _, _ in tallies))
            figure.rounds.append(queries / wall)
        rig.check_texts(figure, {text: vector for _, text, vector in tallies})
        figure.cost = median(figure.rounds)
        figure.setting = (
            f"{_CALLERS} callers; {total / routes.total():.1f} queries to a batch; "
            f"batches: {show_routes(routes)}"
        )
    return Outcome(figures)


def _tasks(
    model: Model, supplies: list[Iterator[str]], seconds: float
) -> tuple[float, list[_Tally]]:
    async def caller(texts: Iterator[str], end: float) -> _Tally:
        count = 0
        while not count or time.perf_counter() < end:
            vector = await model.aembed([text := next(texts)])
            count += 1
        return count, text, vector

    async def crowd() -> tuple[float, list[_Tally]]:
        start = time.perf_counter()
        tallies = await asyncio.gather(*(caller(texts, start + seconds) for texts in supplies))
        return time.perf_counter() - start, tallies

    return asyncio.run(crowd())


def _threads(
    model: Model, supplies: list[Iterator[str]], seconds: float
) -> tuple[float, list[_Tally]]:
    starts: list[float] = []
    ready = Barrier(len(supplies), lambda: starts.append(time.perf_counter()))

    def caller(texts: Iterator[str]) -> _Tally:
        ready.wait()
        count, end = 0, starts[0] + seconds
        while not count or time.perf_counter() < end:
            vector = model.embed([text := next(texts)])
            count += 1
        return count, text, vector

    with ThreadPoolExecutor(len(supplies)) as pool:
        tallies = list(pool.map(caller, supplies))
        return time.perf_counter() - starts[0], tallies
