"""The queries' tail over HTTP, idle and beside clients that saturate the server."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.pipeline.rig import show_routes
from benchmarks.preemption.records import Summary
from benchmarks.preemption.series import arrivals
from benchmarks.report import show_cost
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.serving.loader import Shape
from benchmarks.serving.samples import Timed, Vectors, few, ms, pooled
from benchmarks.serving.site import PATIENCE, Site
from benchmarks.serving.usage import stolen_seconds

IDLE = "idle"
RATE = 100  # queries a second
QUERIES = 2000  # in a row, for each of --seconds
_SLACK = 1e-3
_OVERRUN = 0.25  # seconds that the load goes on past the schedule, which the driver starts late
_HEADER = (
    *("ms", "queries", "p50", "p99", "max", "driver late p99"),
    *("server's total p99", "queue p99", "bulk rate", "queries' lanes", "stolen s"),
)


@dataclass
class Row:
    shape: Shape | None = None  # of the bulk clients
    rounds: list[Timed] = field(default_factory=list)
    spells: list[tuple[float, float]] = field(default_factory=list)  # tokens, and their seconds
    vectors: list[Vectors] = field(default_factory=list)  # that they got
    check: Figure = field(default_factory=Figure)
    stolen: float = 0.0  # seconds, by the hypervisor

    def add(self, timed: Timed, stolen: float) -> str:
        """Keep a round, and describe it."""
        self.rounds.append(timed)
        self.stolen += stolen
        times = f"p50 {ms(timed.latency, 50)} ms, p99 {ms(timed.latency, 99)} ms"
        return f"{times}; the hypervisor took {stolen:.2f} s"


def measure(site: Site) -> None:
    rows = {IDLE: Row()} | {f"beside {shape}": Row(shape) for shape in site.shapes}
    rounds = site.options.rounds
    site.report.note(f"timing serving-tail: {RATE} queries a second")
    try:
        for index in range(rounds):
            schedule = arrivals(RATE, ceil(QUERIES * site.options.seconds / rounds), index)
            for name, row in [*rows.items()][:: -1 if index % 2 else 1]:
                if row.check.problem is None:
                    print(
                        f"  round {index + 1}, {name}: {run_round(site, row, schedule)}", flush=True
                    )
    finally:  # so that an interrupted suite shows what it has
        for row in rows.values():
            check(site, row)
        site.report.add(*summarize(site.model, rows))


def summarize(model: str, rows: Mapping[str, Row], work: str = "serving-tail") -> Summary:
    key = partial(Key, work, model)
    figures, targets, idle = {}, [], _tail(rows[IDLE])
    for name, row in rows.items():
        figures[key(f"{name}: p99")] = tail = _tail(row)
        if name != IDLE:
            excess = None if None in (tail.cost, idle.cost) else tail.cost - idle.cost
            over = key(f"{name}: p99 over idle")
            figures[over] = Figure(excess, problem=tail.problem or idle.problem)
            targets.append(Target(over, Rule.CEILING, _SLACK))
    return figures, targets, [_HEADER, *(_cells(name, row) for name, row in rows.items())]


def run_round(site: Site, row: Row, schedule: list[float]) -> str:
    request = "at_random", site.address, site.queries(len(schedule)), schedule
    ask = partial(site.asker.call, *request, within=schedule[-1] + PATIENCE)
    stolen = stolen_seconds()
    try:
        if row.shape is None:
            timed = ask()
        else:
            with site.saturated(row.shape, schedule[-1] + _OVERRUN) as result:
                timed = ask()
            row.spells.append(result[0].worked.within(timed.window))
            row.vectors.append(result[0].vectors)
    except BenchmarkError as error:
        row.check.problem = str(error)
        return f"FAILED: {error}"
    return row.add(timed, stolen_seconds() - stolen)


def check(site: Site, row: Row) -> None:
    if row.check.problem is None and row.rounds:
        try:
            row.check = site.check(*filter(None, (pooled(row.rounds).vectors, few(row.vectors))))
        except BenchmarkError as error:
            row.check.problem = str(error)


def _tail(row: Row) -> Figure:
    if not row.rounds:
        return row.check
    whole, *rounds = (
        float(np.percentile(timed.latency, 99)) for timed in (pooled(row.rounds), *row.rounds)
    )
    return replace(row.check, cost=whole, rounds=rounds)


def _cells(name: str, row: Row) -> tuple[str, ...]:
    timed, rate = pooled(row.rounds), ""
    if row.spells:
        tokens, seconds = np.sum(row.spells, axis=0)
        rate = show_cost(seconds / tokens, Unit.SECONDS_PER_TOKEN)
    times = (ms(timed.latency, percentile) for percentile in (50, 99, 100))
    tails = (ms(each, 99) for each in (timed.lateness, timed.stage("total"), timed.stage("queue")))
    count, lanes = f"{len(timed.latency):,}", show_routes(timed.lanes)
    return name, count, *times, *tails, rate, lanes, f"{row.stolen:.2f}"
