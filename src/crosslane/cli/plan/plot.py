"""A report as a picture. matplotlib is optional and slow to import, so it is imported late."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from crosslane.cli.plan.findings import Report, kind_of
from crosslane.cli.plan.sentences import about
from crosslane.cli.wording import printable
from crosslane.errors import OutputError
from crosslane.jobs.writing.destination import open_destination, reporting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")
_LOOKS = {"cpu": ("-", "o"), "gpu": ("-", "s"), "cpu+gpu": ("--", "^"), "gpu+cpu": (":", "v")}
_LONGEST_TITLE = 70  # characters
_LEGEND_ROWS = 20


@contextmanager
def open_plot(path: Path) -> Iterator[Callable[[Report], None]]:
    """Refuse now whatever would stop the drawing. The file appears only if the block succeeds."""
    format_ = path.suffix.lower()[1:]
    if format_ not in _FORMATS:
        raise OutputError(f"cannot write {path}: end a plot's name in .png, .svg or .pdf")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise OutputError(
            f"cannot write {path}: a plot needs matplotlib ({error}); "
            'install the plot extra, as in pip install ".[plot]"'
        ) from None

    with open_destination(path, None) as file:

        def save(report: Report) -> None:
            image = _render(report, format_)
            with reporting(path):
                file.write(image)

        yield save


def _render(report: Report, format_: str) -> bytes:
    from matplotlib import style

    image = BytesIO()
    # A user's own settings could send the model's name through TeX.
    with style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script the font lacks
        draw(report).savefig(image, format=format_, dpi=150)
    return image.getvalue()


def draw(report: Report) -> Figure:
    from matplotlib.figure import Figure

    columns = -(-(len(report.plans) + 1) // _LEGEND_ROWS)
    figure = Figure(figsize=(7.5 + 1.8 * columns, 5.5), layout="constrained")
    axes = figure.subplots()
    _draw_times(axes, report)
    _mark_crossovers(axes, report)
    _label_axes(axes, report.unit)
    name = printable(report.model)
    name = name if len(name) <= _LONGEST_TITLE else f"...{name[3 - _LONGEST_TITLE :]}"
    axes.set_title(f"{name}\nlines are predicted, points are measured", parse_math=False)
    figure.legend(loc="outside right upper", ncols=columns, frameon=False)
    return figure


def _draw_times(axes: Axes, report: Report) -> None:
    """With several GPUs, the plans of each share a colour."""
    sizes = [row.tokens for row in report.rows]
    by_device = len(report.plans_of("gpu")) > 1
    colours: dict[str, str] = {}
    palette = cycle(f"C{index}" for index in range(10))
    for plan in report.plans:
        owner = plan.removeprefix("cpu+").removesuffix("+cpu") if by_device else plan
        if owner not in colours:
            colours[owner] = next(palette)
        colour, (line, marker) = colours[owner], _LOOKS[kind_of(plan)]
        predicted = [1e3 * row.predicted[plan] for row in report.rows]
        # One size makes no line, so it gets a dash.
        axes.plot(sizes, predicted, color=colour, ls=line, marker="" if sizes[1:] else "_", ms=18)
        rows = [row for row in report.rows if plan in row.measured]
        measured = [1e3 * row.measured[plan] for row in rows]
        axes.plot([row.tokens for row in rows], measured, color=colour, ls="", marker=marker, ms=5)
        precision = f" ({report.precisions[plan]})" if plan in report.precisions else ""
        axes.plot([], [], color=colour, ls=line, marker=marker, ms=5, label=plan + precision)
    routed = {row.tokens: 1e3 * row.routed for row in report.rows if row.routed is not None}
    if routed and len(report.plans) > 1:
        points = list(routed), list(routed.values())
        axes.plot(*points, "o", color="black", mfc="none", ms=11, mew=0.8, label="router")


def _mark_crossovers(axes: Axes, report: Report) -> None:
    crossovers = report.crossovers()
    for crossover in crossovers:
        axes.axvline(crossover.tokens, color="0.3", ls="-.", lw=0.9)
        axes.annotate(
            f"crossover, about {about(report, crossover)}",
            (crossover.tokens, 0.98),
            xycoords=("data", "axes fraction"),
            xytext=(-3, 0),
            textcoords="offset points",
            rotation=90,
            ha="right",
            va="top",
            size="small",
        )
    if not crossovers and (lead := report.gpu_lead()) is not None:
        note = f"no crossover: the {'GPU' if lead > 0 else 'CPU'} is faster throughout"
        axes.text(0.02, 0.97, note, transform=axes.transAxes, va="top", size="small")


def _label_axes(axes: Axes, unit: str) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(xscale="log", yscale="log", xlabel=f"{unit}s in a batch", ylabel="milliseconds")
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        steps = [1] if high > 300 * low else [1, 2, 5] if high > 10 * low else range(1, 10)
        axis.set_major_locator(LogLocator(subs=steps))
        axis.set_major_formatter("{x:,.7g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.9")
