"""A report, for people and for programs."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict

from crosslane.cli.plan.findings import MIXED_KINDS, Report
from crosslane.cli.plan.fusion import paragraphs
from crosslane.cli.plan.sentences import conclusions
from crosslane.cli.wording import listed, milliseconds, printable

_WIDTH = 80
_GAP = "  "
_UNMEASURED = "-"

_Block = list[str]  # lines of one width: a title, the columns' headings, and then one for each size


def as_json(report: Report) -> str:
    plans, sizes = report.plans, f"{report.unit}s"
    mixing = {kind: report.mixing(kind) for kind in MIXED_KINDS if report.plans_of(kind)}
    rows = [
        {
            sizes: row.tokens,
            "predicted": {plan: row.predicted[plan] for plan in plans},
            "measured": {plan: row.measured.get(plan) for plan in plans},
            "choice": row.choice,
            "routed": row.routed,
            "mixing": {kind: ratios[row.tokens] for kind, ratios in mixing.items()},
        }
        for row in report.rows
    ]
    content: dict[str, object] = {
        "model": report.model,
        "devices": report.precisions,
        "plans": plans,
        "rows": rows,
        "crossovers": [
            {sizes: each.tokens, "seconds": each.seconds, "faster_above": each.faster_above}
            for each in report.crossovers()
        ],
        "gpu_lead": report.gpu_lead(),
        "median_error": report.median_error(plans),
        "median_error_by_plan": {plan: report.median_error([plan]) for plan in plans},
        "conclusions": list(conclusions(report)),
    }
    if report.graph is not None:
        content["graph"] = asdict(report.graph)
    return json.dumps(content, indent=2)


def as_text(report: Report) -> str:
    devices = listed([f"{name} in {precision}" for name, precision in report.precisions.items()])
    title = _wrap(f"{printable(report.model)} on {devices}.")
    fusion = () if report.graph is None else paragraphs(report.graph, _WIDTH)
    parts = [f"{title}\n{_wrap(' '.join(_key(report)))}", *_tables(report)]
    return "\n\n".join([*fusion, *parts, *map(_wrap, conclusions(report))])


def _wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def _key(report: Report) -> Iterator[str]:
    what = "ids" if report.unit == "token" else f"{report.unit}s"
    yield f"Predicted and measured milliseconds for one batch of {what}, on idle devices."
    if len(report.plans) > 1:
        yield "A star marks the fastest plan."
    if report.has_gaps:
        yield (
            f"A dash marks a time that was predicted to be over {report.longest:g} s, and so was "
            f"not measured{'; the prediction stands in for it' if report.plans[1:] else ''}."
        )


def _tables(report: Report) -> Iterator[str]:
    """As many blocks side by side as will fit, each table starting with the sizes."""
    blocks = [_plan_block(report, plan) for plan in report.plans]
    if len(blocks) > 1:
        blocks.append(_router_block(report))
    sizes = _block("", {f"{report.unit}s": [f"{row.tokens:,}" for row in report.rows]})
    tables = [[sizes]]
    for block in blocks:
        if len(_GAP.join(each[0] for each in [*tables[-1], block])) > _WIDTH:
            tables.append([sizes])
        tables[-1].append(block)
    for table in tables:
        yield "\n".join(_GAP.join(cells).rstrip() for cells in zip(*table, strict=True))


def _plan_block(report: Report, plan: str) -> _Block:
    measured = []
    for row in report.rows:
        seconds = row.measured.get(plan)
        wins = len(report.plans) > 1 and seconds == min(row.measured.values(), default=0)
        measured.append(_cell(seconds) + ("*" if wins else " "))
    predicted = [_cell(row.predicted[plan]) for row in report.rows]
    return _block(plan, {"pred.": predicted, "meas. ": measured})


def _router_block(report: Report) -> _Block:
    ratios = report.routing()
    columns = {
        "choice": [row.choice for row in report.rows],
        "meas.": [_cell(row.routed) for row in report.rows],
        "vs. best": [
            f"{ratios[row.tokens] - 1:+z.0%}" if row.tokens in ratios else _UNMEASURED
            for row in report.rows
        ],
    }
    return _block("router", columns)


def _cell(seconds: float | None) -> str:
    return _UNMEASURED if seconds is None else milliseconds(seconds)


def _block(title: str, columns: dict[str, list[str]]) -> _Block:
    widths = [max(map(len, [heading, *cells])) for heading, cells in columns.items()]
    lines = [
        _GAP.join(map(str.rjust, cells, widths))
        for cells in [tuple(columns), *zip(*columns.values(), strict=True)]
    ]
    width = max(len(f"- {title} -"), len(lines[0]))
    heading = f" {title} ".center(width, "-") if title else " " * width
    return [heading, *(line.rjust(width) for line in lines)]
