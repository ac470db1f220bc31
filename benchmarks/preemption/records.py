"""Adds up each row's rounds, and turns them into a table, figures and targets."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from benchmarks.pipeline.rig import show_routes
from benchmarks.preemption.lineups import IDLE, Lineup, Row
from benchmarks.preemption.rounds import Asked, Window, Worked
from benchmarks.results import Figure, Key, Rule, Target, Unit

TAIL, KEPT = "{}: p99", "{}: rate kept"
_YIELD = "time to yield: p99"
_MOST_TO_YIELD, _MOST_TO_SWITCH = 0.3e-3, 1e-3
_SAME = 1.25  # times as long with ten jobs as with one, at the median
_HEADER = (
    *("ms", "queries", "p50", "p99", "max", "driver late p99", "job's rate", "kept"),
    *("suspensions", "suspended", "to yield p99", "losses against alone", "batches"),
)

Table = list[tuple[str, ...]]
Summary = tuple[dict[Key, Figure], list[Target], Table]


@dataclass
class Record:
    asked: list[Asked] = field(default_factory=list)
    spells: list[tuple[float, float]] = field(default_factory=list)  # work, and its seconds
    losses: list[list[float]] = field(default_factory=list)  # of each round
    check: Figure = field(default_factory=Figure)

    def add(self, asked: Asked | None, worked: Worked | None, window: Window) -> None:
        if asked is not None:
            self.asked.append(asked)
            self._note(asked.check)
        if worked is not None:
            self._note(worked.check)
            if worked.losses:
                self.losses.append(worked.losses)
                if not all(map(math.isfinite, worked.losses)):
                    self.fail("a loss is not finite")
            self.spells.append(worked.within(window))

    def fail(self, problem: str | None) -> None:
        self.check.problem = self.check.problem or problem

    @property
    def latency(self) -> list[float]:
        return [seconds for asked in self.asked for seconds in asked.latency]

    @property
    def yields(self) -> list[float]:
        return [seconds for asked in self.asked for seconds in asked.yields]

    @property
    def rate(self) -> float | None:
        return float(np.divide(*np.sum(self.spells, axis=0))) if self.spells else None

    def _note(self, check: Figure) -> None:
        cosines = [cosine for cosine in (self.check.cosine, check.cosine) if cosine is not None]
        self.check.cosine = min(cosines, default=None)
        self.fail(check.problem)


def summarize(lineup: Lineup, records: Mapping[str, Record]) -> Summary:
    key = partial(Key, lineup.suite, lineup.model)
    figures: dict[Key, Figure] = {}
    targets: list[Target] = []

    def add(name: str, figure: Figure, rule: Rule, bound: float | None, *rivals: Key) -> None:
        figures[key(name)] = figure
        if bound is not None:
            targets.append(Target(key(name), rule, bound, rivals, figure.unit))

    for row in lineup.rows:
        record = records[row.name]
        if row.queried is None:
            if record.check.problem is not None:
                figures[key(row.name)] = record.check
            continue
        add(TAIL.format(row.name), _tail(record), Rule.GROWTH, row.growth, key(TAIL.format(IDLE)))
        if row.slack is not None:
            excess = _excess(_tail(record), _tail(records[IDLE]))
            add(f"{row.name}: p99 over idle", excess, Rule.CEILING, row.slack)
        if row.job is not None:
            add(KEPT.format(row.name), _kept(record, records[row.alone]), Rule.FLOOR, row.keeps)
            if row.job.model is None and row.keeps is not None:
                add(f"{row.name}: equal losses", _equal(record, records[row.alone]), Rule.FLOOR, 1)
    if gated := [records[row.name] for row in lineup.rows if row.times_yields]:
        yields = [seconds for record in gated for seconds in record.yields]
        figure = Figure(_p99(yields), setting=f"{len(yields):,} suspensions")
        figure.problem = None if yields else "no suspension was timed"
        add(_YIELD, figure, Rule.CEILING, _MOST_TO_YIELD)

    rows = [_cells(row, records) for row in lineup.rows]
    used = [column for column in zip(_HEADER, *rows, strict=True) if any(column[1:])]
    return figures, targets, list(zip(*used, strict=True))


def summarize_switches(
    work: str, model: str, results: Mapping[str, tuple[list[tuple[float, float]], Figure]]
) -> Summary:
    """`results` has the samples and the check with one job, and then with many."""
    figures, targets, medians = {}, [], []
    table = [("ms", "samples", "suspend p50", "p99", "resume p50", "p99", "both p50", "p99", "max")]
    for name, (samples, check) in results.items():
        middle, tail = (Key(work, model, f"{name}: {which}") for which in ("p50", "p99"))
        figures[middle], figures[tail] = replace(check), replace(check)
        targets.append(Target(tail, Rule.CEILING, _MOST_TO_SWITCH))
        medians.append(middle)
        if samples:
            halves = np.array(samples).T
            times = [np.percentile(each, (50, 99)) for each in (*halves, halves.sum(axis=0))]
            figures[middle].cost, figures[tail].cost = times[-1].tolist()
            cells = map(_ms, (*np.concatenate(times), halves.sum(axis=0).max()))
            table.append((name, f"{len(samples):,}", *cells))
    targets.append(Target(medians[-1], Rule.GROWTH, _SAME, (medians[0],)))
    return figures, targets, table


def gaps(runs: Sequence[Sequence[float]], reference: Sequence[float]) -> list[float]:
    """How far each step's loss is from that of the same step in `reference`, if it got so far."""
    return [
        abs(ours - theirs) for run in runs for ours, theirs in zip(run, reference, strict=False)
    ]


def _tail(record: Record) -> Figure:
    rounds = [_p99(asked.latency) for asked in record.asked]
    return replace(record.check, cost=_p99(record.latency), rounds=rounds)


def _excess(tail: Figure, idle: Figure) -> Figure:
    known = tail.cost is not None and idle.cost is not None
    return Figure(tail.cost - idle.cost if known else None, problem=tail.problem or idle.problem)


def _kept(record: Record, alone: Record) -> Figure:
    share = record.rate / alone.rate if record.rate is not None and alone.rate else None
    return Figure(share, Unit.SHARE, problem=record.check.problem or alone.check.problem)


def _equal(record: Record, alone: Record) -> Figure:
    figure = Figure(unit=Unit.SHARE, problem=record.check.problem or alone.check.problem)
    if apart := _gaps(record, alone):
        figure.cost = apart.count(0) / len(apart)
        between = _show_gaps(_gaps(alone, alone)) or "only one was made"
        figure.setting = f"{_show_gaps(apart)}; between runs alone, {between}"
    return figure


def _gaps(record: Record, alone: Record) -> list[float]:
    """The first run alone is the long one."""
    if not alone.losses:
        return []
    return gaps(record.losses[1:] if record is alone else record.losses, alone.losses[0])


def _show_gaps(apart: list[float]) -> str:
    if any(apart):
        return f"{len(apart)} steps, up to {max(apart):.1e} apart"
    return f"all {len(apart)} equal" if apart else ""


def _cells(row: Row, records: Mapping[str, Record]) -> tuple[str, ...]:
    record, cells = records[row.name], [""] * (len(_HEADER) - 1)
    if asked := record.asked:
        lateness = _p99(np.concatenate([each.lateness for each in asked]))
        times = *np.percentile(record.latency, (50, 99, 100)), lateness
        cells[:5] = f"{len(record.latency):,}", *map(_ms, times)
        suspensions = sum(each.suspensions for each in asked)
        suspended = sum(each.suspended for each in asked)
        cells[7:10] = f"{suspensions:,}", f"{1e3 * suspended:,.0f}", _ms(_p99(record.yields))
        routes = sum((each.routes for each in asked), Counter())
        cells[11] = show_routes(routes)
    if (rate := record.rate) is not None:
        alone = records[row.alone]
        cells[5] = f"{rate / 1e3:,.1f} ktok/s" if row.job.model else f"{rate:.2f} steps/s"
        cells[6] = f"{rate / alone.rate:.1%}" if alone.rate else ""
        cells[10] = _show_gaps(_gaps(record, alone))
    return row.name + (" (FAILED)" if record.check.problem else ""), *cells


def _p99(values: Sequence[float]) -> float | None:
    return float(np.percentile(values, 99)) if len(values) else None


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e3 * seconds:.3f}"
