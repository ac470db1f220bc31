"""Draws the queries' tail and the bulk rate under each mechanism, from a --json file."""

import argparse
import json
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import BenchmarkError
from benchmarks.preemption.lineups import IDLE, MECHANISM_ROWS, RESERVE
from benchmarks.preemption.records import KEPT, TAIL

_LABELS = {
    "queue": "One queue",
    "slicing": "Two processes, time-sliced",
    "priority": "Stream priority alone",
    "reserve": f"{RESERVE:.0%} of the SMs reserved",
    "process": "Gate, two processes",
    "forced": "Gate, queries on the GPU",
    "gate": "Gate, queries routed",
}
_GATED = ("process", "forced", "gate")
# Mid-tones, which stand out about equally from white and from near-black.
_INK, _RIVAL, _OURS = "#747d88", "#9aa3ad", "#2b7de9"
_WIDTH, _TOP, _PITCH, _THICKNESS = 770, 34, 27, 15
_TAIL_AT, _TAIL_ROOM, _KEPT_AT, _KEPT_ROOM = 206, 280, 572, 140
_OUTLIER = 2.0  # A bar so many times as long as the next is broken, or the rest would be specks.


class Bar(NamedTuple):
    mechanism: str
    p99: float
    kept: float


def read(results: Iterable[Mapping[str, Any]]) -> tuple[float, list[Bar]]:
    """The idle p99, and each mechanism that was measured and right. A later result wins."""
    costs = {
        figure["contestant"]: figure["cost"]
        for result in results
        for figure in result["figures"]
        if figure["work"] == "preemption-gpu" and figure["cost"] and not figure["problem"]
    }
    bars = []
    for mechanism in _LABELS:
        names = [form.format(MECHANISM_ROWS[mechanism].name) for form in (TAIL, KEPT)]
        if all(name in costs for name in names):
            bars.append(Bar(mechanism, *(costs[name] for name in names)))
    if not bars or TAIL.format(IDLE) not in costs:
        raise BenchmarkError("there is nothing to draw; run preemption-gpu with --json")
    return costs[TAIL.format(IDLE)], bars


def draw(idle: float, bars: list[Bar]) -> str:
    second, longest = sorted([idle, *(bar.p99 for bar in bars)])[-2:]
    reach = 1.4 * second if longest > _OUTLIER * second else longest
    most_kept = max(1, *(bar.kept for bar in bars))
    bottom = _TOP + _PITCH * len(bars)
    idle_at = _TAIL_AT + _TAIL_ROOM * idle / reach
    parts = [
        _text(_TAIL_AT, 18, "Query p99 beside bulk work", bold=True),
        _text(_KEPT_AT, 18, "Bulk rate kept", bold=True),
    ]
    for index, bar in enumerate(bars):
        top, is_ours = _TOP + _PITCH * index, bar.mechanism in _GATED
        fill, ink, line = _OURS if is_ours else _RIVAL, _OURS if is_ours else _INK, top + 12
        tail, kept = _TAIL_ROOM * min(bar.p99 / reach, 1), _KEPT_ROOM * bar.kept / most_kept
        pieces = (
            [(0, tail)] if bar.p99 <= reach else [(0, tail - 34), (tail - 29, 5), (tail - 19, 19)]
        )
        digits = 2 if bar.p99 < 0.01 else 1
        parts += [
            _text(_TAIL_AT - 10, line, _LABELS[bar.mechanism], ink, "end", is_ours),
            *(_bar(_TAIL_AT + at, top, length, fill) for at, length in pieces),
            _text(max(_TAIL_AT + tail, idle_at) + 7, line, f"{1e3 * bar.p99:.{digits}f} ms", ink),
            _bar(_KEPT_AT, top, kept, fill),
            _text(_KEPT_AT + kept + 7, line, f"{bar.kept:.0%}", ink),
        ]
    parts += [
        f'<path d="M{idle_at:.1f} {_TOP - 6}V{bottom - 2}" stroke="#d9730d" stroke-width="1.5" '
        'stroke-dasharray="4 3"/>',
        _text(idle_at, bottom + 13, f"idle GPU: {1e3 * idle:.2f} ms", "#c4660a", "middle"),
    ]
    size = f'width="{_WIDTH}" height="{bottom + 22}" viewBox="0 0 {_WIDTH} {bottom + 22}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
    title = "<title>Query p99 and bulk rate kept, for each way of sharing a GPU</title>"
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([opening, title, *parts, "</svg>\n"])


def _bar(x: float, y: float, length: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{length:.1f}" height="{_THICKNESS}" fill="{fill}"/>'


def _text(
    x: float, y: float, words: str, ink: str = _INK, anchor: str = "start", bold: bool = False
) -> str:
    style = f'fill="{ink}" text-anchor="{anchor}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS.json")
    parser.add_argument("out", type=Path, metavar="OUT.svg")
    options = parser.parse_args(arguments)
    if options.out.suffix != ".svg":
        parser.error(f"the last argument is the picture to write, and {options.out} is not an .svg")
    try:
        results = [json.loads(path.read_text()) for path in options.results]
        options.out.write_text(draw(*read(results)))
    except (BenchmarkError, OSError) as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError):
        parser.error("the results must be a file that `python -m benchmarks --json` wrote")


if __name__ == "__main__":
    main()
