"""The tail of random queries while another process saturates the GPU: routed, against GPU only."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, islice
from math import ceil
from statistics import mean, median

import numpy as np

from benchmarks.pipeline import Outcome
from benchmarks.pipeline.driver import Load, drive, poisson
from benchmarks.pipeline.hog import Hog, Mark, teraflops
from benchmarks.pipeline.rig import Rig, counting_routes, show_routes, spread
from benchmarks.pipeline.spans import tracing
from benchmarks.results import Figure
from crosslane import Model

_RATE = 200  # queries a second
_QUERIES = 2000  # for each contestant in each condition, and each of --seconds
_SETTLING = 0.4  # seconds of untimed load after the hog starts, and before a switch is timed
_HOG_ON, _HOG_OFF = 0.6, 0.9  # seconds that the router is given to leave, and to return
_STREAK = 10  # batches in a row on one side, for the router to have moved there
_HEADER = (
    *("ms", "queries", "p50", "p90", "p99", "max"),
    *("driver late p50", "p99", "hog TFLOP/s", "batches"),
)


@dataclass
class _Record:
    figure: Figure = field(default_factory=Figure)
    loads: list[Load] = field(default_factory=list)
    routes: Counter[str] = field(default_factory=Counter)
    hog_rates: list[float] = field(default_factory=list)


def measure(rig: Rig) -> Outcome:
    models, texts = {"auto": rig.routed}, cycle(rig.queries)  # calibrated before there is a hog
    device = "cuda" if rig.options.accelerator == "cuda" else "cpu"
    figures, table = {}, [_HEADER]
    with closing(Hog(device, rig.options.hog_sleeps)) as hog:
        models["GPU only"] = rig.gpu_only
        hog.pause()  # waits for it to load
        for condition, running in (("with no hog", None), ("beside the hog", hog)):
            for name, record in _race(rig, models, texts, running).items():
                figures[f"{name}, p99 {condition}"] = record.figure
                table.append(_row(f"{name}, {condition}", record))
        start = hog.run()
        time.sleep(rig.options.seconds)
        table.append(("the hog alone", *[""] * 7, f"{teraflops(start, hog.pause()):.1f}", ""))
        figures |= _switches(rig, texts, hog)
    return Outcome(figures, table)


def _race(
    rig: Rig, models: dict[str, Model], texts: Iterator[str], hog: Hog | None
) -> dict[str, _Record]:
    """In each round both get the same arrivals, and they take turns to go first."""
    records = {name: _Record() for name in models}
    rounds = rig.options.rounds
    if hog:
        hog.run()
    for model in models.values():
        _send(model, texts, poisson(_RATE, ceil(_RATE * _SETTLING), seed=rounds))
    sent = []
    for seed in range(rounds):
        schedule = poisson(_RATE, ceil(_QUERIES * rig.options.seconds / rounds), seed)
        for name in list(models)[:: -1 if seed % 2 else 1]:
            record, start = records[name], hog and hog.run()
            with counting_routes(models[name], record.routes):
                queries, load = _send(models[name], texts, schedule)
            if hog:
                record.hog_rates.append(teraflops(start, hog.run()))
            record.loads.append(load)
            record.figure.rounds.append(float(np.percentile(load.latency, 99)))
            sent.append((record, {queries[i]: load.answers[i] for i in spread(len(queries))}))
    for record, answers in sent:
        rig.check_texts(record.figure, answers)
    for record in records.values():
        latency = np.concatenate([load.latency for load in record.loads])
        record.figure.cost = float(np.percentile(latency, 99))
    return records


def _send(
    model: Model,
    texts: Iterator[str],
    schedule: Sequence[float],
    meanwhile: Callable[[], object] = lambda: None,
) -> tuple[list[str], Load]:
    queries = list(islice(texts, len(schedule)))
    return queries, drive(lambda index: model.embed([queries[index]]), schedule, meanwhile)


def _row(name: str, record: _Record) -> tuple[str, ...]:
    latency = np.concatenate([load.latency for load in record.loads])
    lateness = np.concatenate([load.lateness for load in record.loads])
    times = *np.percentile(latency, (50, 90, 99, 100)), *np.percentile(lateness, (50, 99))
    rate = f"{mean(record.hog_rates):.1f}" if record.hog_rates else ""
    cells = (f"{1e3 * seconds:.3f}" for seconds in times)
    return name, f"{len(latency):,}", *cells, rate, show_routes(record.routes)


def _switches(rig: Rig, texts: Iterator[str], hog: Hog) -> dict[str, Figure]:
    """Start and stop the hog under a steady load, and read each batch's route from a trace."""
    rounds, marks = rig.options.rounds, list[Mark]()

    def toggle() -> None:
        time.sleep(_HOG_OFF)
        for _ in range(rounds):
            marks.append(hog.run())
            time.sleep(_HOG_ON)
            marks.append(hog.pause())
            time.sleep(_HOG_OFF)

    seconds = _HOG_OFF + rounds * (_HOG_ON + _HOG_OFF)
    schedule = [at for at in poisson(_RATE, ceil(2 * _RATE * seconds), rounds + 1) if at < seconds]
    with tracing() as spans:
        _send(rig.routed, texts, schedule, toggle)
    routes = [(span.start, span.plan != "cpu") for span in spans]

    figures = {}
    for name, to_gpu, moments, allowed in (
        ("leaving the GPU, once the hog starts", False, marks[0::2], _HOG_ON),
        ("returning, once it stops", True, marks[1::2], _HOG_OFF),
    ):
        delays = [switch_delay(routes, mark.time, allowed, to_gpu) for mark in moments]
        seen = [delay for delay in delays if delay is not None]
        before = [gpu for at, gpu in routes if any(0 < m.time - at < _SETTLING for m in moments)]
        outcome = f"{len(seen)} of {rounds} times within {allowed} s"
        if before.count(to_gpu) > before.count(not to_gpu):
            seen, outcome = [], "there was no move to make"
        remark = f"{outcome}; just before, {sum(before)} of {len(before)} batches were on the GPU"
        figures[name] = Figure(median(seen) if seen else None, rounds=seen, setting=remark)
    return figures


def switch_delay(
    routes: Sequence[tuple[float, bool]], moment: float, allowed: float, to_gpu: bool
) -> float | None:
    """The seconds from `moment` to the first of a streak of batches on the new side, if any.

    `routes` has each batch's time, and whether it used the GPU.
    """
    streak: list[float] = []
    for at, on_gpu in routes:
        if moment <= at < moment + allowed:
            streak = [*streak, at] if on_gpu == to_gpu else []
            if len(streak) == _STREAK:
                return streak[0] - moment
    return None
