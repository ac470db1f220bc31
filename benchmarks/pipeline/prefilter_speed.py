"""The wall time and the GPU time of a rerank, in full and behind small as a prefilter."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

import crosslane
from benchmarks.models import random_reranker
from benchmarks.pipeline import Outcome
from benchmarks.pipeline.rig import Rig, spread
from benchmarks.pipeline.spans import busy_seconds, tracing
from benchmarks.prose import Prose
from benchmarks.results import Figure
from benchmarks.workloads import QUERY_LENGTH, mixed_lengths
from crosslane.program import Floats

_KEPT_SHARE = 0.1
_SCORE_BOUND = 0.02  # that a 16-bit score is promised to be within
_FULL = "full rerank"


def measure(rig: Rig, shape: str) -> Outcome:
    options = rig.options
    folder = random_reranker(shape, options.cache, rig.checkpoint).folder
    prose = Prose(rig.checkpoint.tokenizer(), "prefilter")
    (query,) = prose.write([QUERY_LENGTH])
    documents = prose.write(mixed_lengths(max(options.candidates, 2), seed=0))
    keep = max(round(_KEPT_SHARE * len(documents)), 1)
    # A prefilter runs on the CPU unless it was loaded without one.
    prefilters = {
        f"prefilter on {model.device} in {model.precision}": model
        for model in (rig.cpu_only, rig.cpu_int8, rig.gpu_only)
    }

    with crosslane.load(folder, options.accelerator) as reranker:
        calls = {
            name: partial(reranker.rerank, query, documents, prefilter=prefilter, keep=keep)
            for name, prefilter in {_FULL: None, **prefilters}.items()
        }
        scores = {name: call() for name, call in calls.items()}
        walls = {name: Figure() for name in calls}
        computes = {name: Figure() for name in calls}
        for name, call in [*calls.items()] * options.rounds:
            walls[name].rounds.append(_time(call, options.seconds / options.rounds))
            with tracing() as spans:
                call()
            computes[name].rounds.append(busy_seconds(spans, reranker.device))

    picked = spread(len(documents))
    sample = [documents[index] for index in picked]
    with crosslane.load(folder, "cpu", "fp32") as exact:
        _check_scores(walls[_FULL], scores[_FULL][picked], exact.rerank(query, sample))
    for name, prefilter in prefilters.items():
        _check_kept(walls[name], scores[name], scores[_FULL], keep)
        vectors = dict(zip(sample, prefilter.embed(sample), strict=True))
        rig.check_texts(walls[name], vectors, prefilter.precision)

    figures = {}
    for kind, group in (("wall", walls), ("GPU compute", computes)):
        for name, figure in group.items():
            figures[f"{kind}, {name}"] = figure
            figure.cost = median(figure.rounds)
            remark = f"{len(documents):,} candidates"
            if name != _FULL:
                remark = f"{figure.cost / group[_FULL].cost:.2f} of the full one's; keeps {keep}"
            figure.setting = "; ".join(filter(None, (remark, figure.setting)))
    return Outcome(figures)


def _time(call: Callable[[], object], seconds: float) -> float:
    durations: list[float] = []
    while sum(durations) < seconds:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return median(durations)


def _check_kept(figure: Figure, scores: Floats, full: Floats, keep: int) -> None:
    kept = scores >= 0
    if kept.sum() == keep:
        _check_scores(figure, scores[kept], full[kept])
    else:
        figure.problem = f"wrong scores: {kept.sum()} documents were reranked, not {keep}"


def _check_scores(figure: Figure, scores: Floats, expected: Floats) -> None:
    error = np.abs(scores - expected).max()
    figure.setting = f"scores within {error:.4f}, in a range of {np.ptp(expected):.3f}"
    if not error <= _SCORE_BOUND:
        figure.problem = f"wrong scores: one is out by more than {_SCORE_BOUND}"
