"""The bulk job: long calls on distinct texts, with a count of its tokens as they are done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

import numpy as np

from benchmarks.pipeline.rig import Rig, spread
from benchmarks.preemption.rounds import Job
from benchmarks.prose import Prose
from benchmarks.results import COSINE_FLOORS, Figure, verify
from benchmarks.workloads import QUERY_LENGTH, mixed_lengths
from crosslane import Model
from crosslane.backends import Lane
from crosslane.program import Floats

_SHORTEST_CALL = 1 / 8  # of the texts
_SPARE = 1.05  # so that the call which is meant to be the last one is

# With so many added tokens before it, the native tokenizer hands a text over whole.
DOUBTFUL_START = "[MASK] " * 5

Answer = tuple[Floats, Floats]  # the vectors that a call should give, and those that it gave


class Bulk:
    def __init__(self, rig: Rig, count: int) -> None:
        self._rig = rig
        self._texts = Prose(rig.checkpoint.tokenizer(), "bulk").write(mixed_lengths(count, 0))
        self._doubtful = [DOUBTFUL_START + text for text in self._texts]
        self._expected: dict[bool, Floats] = {}  # for each kind of text
        self._accuracy = Figure()
        self._pace = 0.0  # texts a second, at best

    def warm(self, model: Model, job: Job) -> None:
        """The first time, this also takes the vectors that every later call is held to."""
        model.embed(self._of(job)[: ceil(len(self._texts) * _SHORTEST_CALL)], priority=job.priority)
        if job.doubtful not in self._expected:
            texts = self._of(job)
            self._expected[job.doubtful] = expected = self._embed(model, job.priority, texts)
            sample = {texts[i]: expected[i] for i in spread(len(texts))}
            self._rig.check_texts(self._accuracy, sample)

    def feed(
        self, model: Model, job: Job, until: float, index: int = 0, jobs: int = 1
    ) -> list[Answer]:
        """Each of `jobs` has its own texts. The last call is cut, to end soon after `until`."""
        most, answers = len(self._texts) // jobs, []
        first, every = index * most, self._of(job)
        while (left := until - time.monotonic()) > 0:
            count = ceil(min(max(_SPARE * left * self._pace / jobs, most * _SHORTEST_CALL), most))
            texts = every if count == len(every) else every[first : first + count]
            expected = self._expected[job.doubtful][first : first + count]
            answers.append((expected, self._embed(model, job.priority, texts)))
        return answers

    def check(self, answers: list[Answer]) -> Figure:
        figure = Figure(cosine=self._accuracy.cosine, problem=self._accuracy.problem)
        for expected, vectors in answers:
            picked = spread(len(vectors))
            _, problem = verify(vectors[picked], expected[picked], "bf16")
            if not np.einsum("ij,ij->i", vectors, expected).min() >= COSINE_FLOORS["bf16"]:
                problem = "wrong vectors: the bulk job's differ from those of an undisturbed run"
            figure.problem = figure.problem or problem
        return figure

    def _of(self, job: Job) -> list[str]:
        return self._doubtful if job.doubtful else self._texts

    def _embed(self, model: Model, priority: str, texts: list[str]) -> Floats:
        start = time.monotonic()
        vectors = model.embed(texts, priority=priority)
        self._pace = max(self._pace, len(texts) / (time.monotonic() - start))
        return vectors


@contextmanager
def metering() -> Iterator[list[tuple[float, int]]]:
    """When each bulk batch ended, and its tokens.

    A long call tells nothing until it returns, and a trace would slow the queries. So this looks
    in at the lanes, which costs a query one more function call.
    """
    finished: list[tuple[float, int]] = []
    run_timed = Lane.run_timed

    def metered(lane, batch, rows=None):
        out, timing = run_timed(lane, batch, rows)
        is_first_stage = rows is None
        if is_first_stage and batch.token_count > QUERY_LENGTH * batch.sequence_count:
            finished.append((timing.ended, batch.token_count))
        return out, timing

    Lane.run_timed = metered
    try:
        yield finished
    finally:
        Lane.run_timed = run_timed
