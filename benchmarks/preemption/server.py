"""A worker that holds models. It answers queries, runs a bulk job, or does both at once."""

import gc
import sys
import time
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from itertools import cycle, islice, zip_longest

import crosslane
from benchmarks import BenchmarkError
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.pipeline.driver import drive
from benchmarks.pipeline.rig import Rig, counting_routes, spread
from benchmarks.pipeline.spans import busy_seconds, tracing
from benchmarks.preemption import switching
from benchmarks.preemption.bulk import Bulk, metering
from benchmarks.preemption.rounds import SETTLING, Asked, Job, Served, Worked
from benchmarks.results import Figure, Unit
from crosslane import Model
from crosslane.preemption.gates import DEFAULT_FLOOR

_OVERRUN = 0.07  # seconds that a job goes on past the schedule, which the driver starts late
_WARMING_QUERIES = 20


class Server:
    """Each public method is one request."""

    def open(
        self,
        options: Options,
        checkpoints: Mapping[str, Checkpoint],
        bulk: Served,
        bulk_texts: int,
        reserve: float | None,
    ) -> None:
        """All of the setting up that leaves the GPU alone."""
        if reserve is not None:
            crosslane.configure(reserve=reserve)
        self._dry = options.accelerator != "cuda"
        if bulk.has_gpu and not self._dry:
            import_module("crosslane.backends.cuda.backend")
        self._rigs = {size: Rig(options, checkpoint) for size, checkpoint in checkpoints.items()}
        self._bulk = Bulk(self._rigs[bulk.size], bulk_texts)
        self._queries = cycle(self._rigs[bulk.size].queries)
        self._models: dict[Served, Model] = {}

    def load(self, queried: Sequence[Served], jobs: Sequence[Job]) -> None:
        for served in queried:
            model, texts = self._model(served), islice(self._queries, _WARMING_QUERIES)
            for text in texts:
                model.embed([text])
            _ = self._rigs[served.size].exact
        for job in jobs:
            self._bulk.warm(self._model(job.model), job)
        gc.collect()

    def query_seconds(self, served: Served) -> float:
        durations = []
        for text in islice(self._queries, _WARMING_QUERIES):
            start = time.monotonic()
            self._models[served].embed([text])
            durations.append(time.monotonic() - start)
        return min(durations)

    def work(self, job: Job, until: float) -> Worked:
        with metering() as finished:
            began = time.monotonic()
            answers = self._bulk.feed(self._models[job.model], job, until)
        return Worked(began, finished, self._bulk.check(answers))

    def ask(
        self, served: Served, schedule: list[float], job: Job | None, floor: float | None
    ) -> tuple[Asked, Worked | None]:
        model, texts = self._models[served], list(islice(self._queries, len(schedule)))
        gate, routes, answers = model._deployment.backends[0].gate, Counter(), []
        before, old_yields = model.status().lanes[0], gate.yields()

        def feed() -> None:
            if job is not None:
                until = time.monotonic() + schedule[-1] + _OVERRUN
                answers.extend(self._bulk.feed(self._models[job.model], job, until))

        with _floor(floor), counting_routes(model, routes), metering() as finished:
            began = time.monotonic()
            load = drive(lambda index: model.embed([texts[index]]), schedule, feed)

        after, first = model.status().lanes[0], bisect(schedule, SETTLING)
        asked = Asked(
            load.latency[first:],
            load.lateness[first:],
            (load.origin + SETTLING, load.origin + schedule[-1]),
            Figure(),
            routes,
            after.suspensions - before.suspensions,
            after.suspended - before.suspended,
            new_samples(old_yields, gate.yields()),
        )
        sample = {texts[index]: load.answers[index] for index in spread(len(texts))}
        self._rigs[served.size].check_texts(asked.check, sample)
        return asked, job and Worked(began, finished, self._bulk.check(answers))

    def busy_share(self, job: Job, seconds: float) -> Figure:
        """The share of the time in which the GPU computes, from the start of a call."""
        model = self._models[job.model]
        with tracing() as spans:
            start = time.monotonic()
            answers = self._bulk.feed(model, job, start + seconds)
            wall = time.monotonic() - start
        figure = self._bulk.check(answers)
        figure.cost, figure.unit = busy_seconds(spans, f"{model.device} offline") / wall, Unit.SHARE
        return figure

    def switch(
        self, jobs: Sequence[Job], seconds: float
    ) -> tuple[list[tuple[float, float]], Figure]:
        backend = self._models[jobs[0].model]._deployment.backends[0]
        page = backend.gate.page
        is_waiting = (lambda: page.word) if self._dry else backend.marker.item
        until, usual = time.monotonic() + SETTLING + seconds, sys.getswitchinterval()
        with ThreadPoolExecutor(len(jobs)) as pool:
            feeds = [
                pool.submit(self._bulk.feed, self._models[job.model], job, until, index, len(jobs))
                for index, job in enumerate(jobs)
            ]
            time.sleep(SETTLING)
            samples = switching.sample(page, is_waiting, until)
        sys.setswitchinterval(usual)  # a job may have ended in the middle of a sample
        check = self._bulk.check([answer for feed in feeds for answer in feed.result()])
        if not samples:
            raise BenchmarkError("the offline stream was never seen to compute")
        return samples, check

    def _model(self, served: Served) -> Model:
        if served not in self._models:
            rig = self._rigs[served.size]
            if not served.has_gpu:
                model = rig.cpu_only
            elif served.plan == "auto":
                model = rig.routed
            else:
                model = crosslane.load(rig.checkpoint.folder, rig.every_device, plan=served.plan)
            self._models[served] = model
        return self._models[served]


def new_samples(before: Sequence[float], after: Sequence[float]) -> list[float]:
    """What was written to a ring between two looks at it."""
    return [new for old, new in zip_longest(before, after) if new != old]


@contextmanager
def _floor(floor: float | None) -> Iterator[None]:
    crosslane.configure(offline_floor=DEFAULT_FLOOR if floor is None else floor)
    try:
        yield
    finally:
        crosslane.configure(offline_floor=DEFAULT_FLOOR)
