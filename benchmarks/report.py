"""Prints figures as they come and the targets last, and keeps a JSON file up to date."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.results import Figure, Key, Rule, Target, Unit


class Report:
    def __init__(self, context: dict[str, str], path: Path | None) -> None:
        self.figures: dict[Key, Figure] = {}
        self._targets: list[Target] = []
        self._tables: dict[str, Sequence[tuple[str, ...]]] = {}
        self._context = context
        self._path = path
        self._start = time.monotonic()
        self._save()
        print(_table(context.items()), flush=True)

    def note(self, text: str) -> None:
        print(f"\n[{time.monotonic() - self._start:.0f} s] {text}", flush=True)

    def add(
        self,
        figures: Mapping[Key, Figure],
        targets: Iterable[Target],
        table: Sequence[tuple[str, ...]] = (),
    ) -> None:
        """Record the figures of one piece of work on one model, and the table behind them."""
        work, model, _ = next(iter(figures))
        title = f"{work}: {model}"
        self.figures |= figures
        self._targets += targets
        if table:
            self._tables[title] = table
        self._save()
        self.note(title)
        if table:
            print(_table(table), end="\n\n")
        rows = [_figure_row(key, figure) for key, figure in figures.items()]
        print(_table(rows), flush=True)

    def finish(self) -> None:
        if not self._targets:
            return
        self.note("targets")
        header = ("work", "model", "ours", "result", "target", "", "against")
        print(_table([header, *map(self._target_row, self._targets)]), flush=True)

    def _target_row(self, target: Target) -> tuple[str, ...]:
        verdict = target.judge(self.figures)

        def show(value: float) -> str:
            return f"{value:.2f}x" if target.rivals else show_cost(value, target.unit)

        against = ""
        if verdict.rival is not None:
            same_work = verdict.rival.work == target.ours.work
            against = verdict.rival.contestant if same_work else verdict.rival.work
        result = "" if verdict.value is None else show(verdict.value)
        at_least = target.rule in (Rule.SPEEDUP, Rule.FLOOR)
        bound = f"{'>=' if at_least else '<='} {show(target.bound)}"
        return (*target.ours, result, bound, verdict.outcome, against)

    def _save(self) -> None:
        if self._path is not None:
            content = {
                "context": self._context,
                "figures": [key._asdict() | asdict(item) for key, item in self.figures.items()],
                "targets": [asdict(t) | asdict(t.judge(self.figures)) for t in self._targets],
                "tables": self._tables,
            }
            draft = Path(f"{self._path}.draft")
            draft.write_text(json.dumps(content, indent=2) + "\n")
            draft.replace(self._path)


def show_cost(cost: float, unit: Unit) -> str:
    match unit:
        case Unit.SECONDS:
            return f"{cost * 1e3:.3f} ms" if cost < 0.1 else f"{cost:.2f} s"
        case Unit.SECONDS_PER_TOKEN if cost > 1e-3:
            return f"{1 / cost:.1f} tok/s"
        case Unit.SECONDS_PER_TOKEN:
            return f"{1e-6 / cost:.2f} Mtok/s" if cost <= 1e-6 else f"{1e-3 / cost:.2f} ktok/s"
        case Unit.SECONDS_PER_IMAGE:
            return f"{1 / cost:,.1f} images/s"
        case Unit.BYTES:
            return f"{cost / 2**20:.0f} MiB"
        case Unit.SHARE:
            return f"{cost:.1%}"
        case Unit.PER_SECOND:
            return f"{cost:,.0f}/s"


def _figure_row(key: Key, figure: Figure) -> tuple[str, ...]:
    cost = spread = ""
    if figure.cost is not None:
        cost = show_cost(figure.cost, figure.unit)
        if len(figure.rounds) > 1 and figure.cost:
            spread = f"spread {(max(figure.rounds) - min(figure.rounds)) / figure.cost:.0%}"
    cosine = "" if figure.cosine is None else f"cosine {figure.cosine:.6f}"
    remarks = [figure.setting] if figure.setting else []
    if failed := sum(isinstance(trial, str) for trial in figure.trials.values()):
        remarks.append(f"{failed} OTHER SETTINGS FAILED")
    if figure.problem is not None:
        remarks.append(f"FAILED: {figure.problem}")
    return key.contestant, cost, spread, cosine, "; ".join(remarks)


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
