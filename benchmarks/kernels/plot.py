"""A bar for each kernel's share of the roofline."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.kernels.records import LEAST_SHARE, OURS, Roofline, Work

_OURS, _OTHERS, _INK = "#2b7de9", "#9aa3ad", "#444b53"
_LABEL = {"padding": 4, "fontsize": 8, "color": _INK, "bbox": {"color": "white", "pad": 0}}
_GAP = 0.7  # between two kinds of work, in bars


def draw(
    path: Path, hardware: str, roofline: Roofline, shares: Mapping[tuple[Work, str], float]
) -> None:
    works = [*dict.fromkeys(work for work, _ in shares)]
    height = len(shares) + _GAP * len(works)
    figure = Figure(figsize=(9, 1.3 + 0.2 * height), layout="constrained")
    axes, at, ticks = figure.subplots(), 0.0, {}
    for work in works:
        first = at
        for (each, name), share in shares.items():
            if each == work:
                bar = axes.barh(at, share, 0.85, color=_OURS if name == OURS else _OTHERS)
                axes.bar_label(bar, [f"{name}  {share:.0%}"], **_LABEL)
                at += 1
        if not work.flops:
            axes.vlines(LEAST_SHARE, first - 0.5, at - 0.5, _INK, ":", linewidth=0.8)
        ticks[(first + at - 1) / 2] = f"{work.name}\n{work.shape}"
        at += _GAP
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_yticks([*ticks], [*ticks.values()], fontsize=8)
    axes.set(xlim=(0, 1.3 * max(1, *shares.values())), ylim=(height - _GAP, -1))
    axes.set_xlabel(f"Share of the roofline (dotted: {LEAST_SHARE:.0%}, for memory-bound work)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    peaks = f"{roofline.bandwidth / 1e9:,.0f} GB/s copied, {roofline.rate / 1e12:.3g} TFLOP/s"
    axes.set_title(f"{hardware}: {peaks}", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
