"""The findings in words, a paragraph for each."""

from collections.abc import Collection, Iterator
from itertools import groupby

from crosslane.cli.plan.findings import MIXED_KINDS, Crossover, Report
from crosslane.cli.wording import count, listed, milliseconds

_TIE = 0.05  # a smaller difference between two plans may well be noise


def conclusions(report: Report) -> Iterator[str]:
    if len(report.plans) == 1:
        yield (
            f"{report.plans[0]} is the only device in use, so there is one plan and nothing to "
            "route. `crosslane devices` lists the others."
        )
    elif not report.cpu_and_gpu():
        yield "The CPU is not in use, so there is no crossover and no mixed plan."
    else:
        yield f"{_crossover(report)} {_head_start(report)}"
        yield from (_mixing(report, kind) for kind in MIXED_KINDS if report.plans_of(kind))
    yield " ".join(_accuracy(report))


def about(report: Report, crossover: Crossover) -> str:
    """Two figures, since it lies between the sizes that were timed."""
    return count(round(float(f"{crossover.tokens:.2g}")), report.unit)


def _name(report: Report, kind: str) -> str:
    plans = report.plans_of(kind)
    if len(plans) == 1:
        return plans[0]
    return "the fastest GPU" if kind == "gpu" else f"the fastest {kind} plan"


def _crossover(report: Report) -> str:
    cpu, gpu = report.cpu_and_gpu()[0]
    first, second = ("gpu", "cpu") if gpu < cpu else ("cpu", "gpu")
    leader, other = _name(report, first), _name(report, second)
    match report.crossovers():
        case []:
            return f"No crossover: {leader} beats {other} {_everywhere(report)}."
        case [one]:
            size = about(report, one)
            return f"Crossover: {leader} is faster below about {size}, and {other} above."
        case several:
            turns = [
                f"{_name(report, c.faster_above)} from about {about(report, c)}" for c in several
            ]
            return f"Crossovers: {leader} is faster at first, then {', then '.join(turns)}."


def _head_start(report: Report) -> str:
    lead, gpu = report.gpu_lead(), _name(report, "gpu")
    assert lead is not None
    size, gap = count(report.rows[0].tokens, report.unit), f"{milliseconds(abs(lead))} ms"
    if lead > 0:
        held = gpu if len(report.plans_of("gpu")) == 1 else "every GPU"
        return f"At {size}, cpu wins once other work holds {held} up for more than {gap}."
    return f"At {size}, cpu is {gap} ahead even when {gpu} is idle."


def _mixing(report: Report, kind: str) -> str:
    ratios = report.mixing(kind)
    wins = {tokens: ratio for tokens, ratio in ratios.items() if ratio < 1 - _TIE}
    losses = {tokens: ratio for tokens, ratio in ratios.items() if ratio > 1 + _TIE}
    ties = ratios.keys() - wins.keys() - losses.keys()
    outcomes = []
    if wins:
        best = min(wins, key=wins.__getitem__)
        saving = f"{_percent(1 - wins[best])} less time"
        saving = f"up to {saving}{_at(report, best)}" if len(wins) > 1 else saving
        outcomes.append(f"wins {_where(report, wins)}, taking {saving}")
    if ties:
        outcomes.append(f"is within {_TIE:.0%} {_where(report, ties)}")
    if losses:
        where = "elsewhere" if outcomes and len(losses) > 1 else _where(report, losses)
        outcomes.append(f"loses {where}, taking {_cost(report, losses)}")
    return f"Against the best single device, {_name(report, kind)} {'. It '.join(outcomes)}."


def _accuracy(report: Report) -> Iterator[str]:
    error = report.median_error(report.plans)
    if error is None:
        yield "Nothing was measured, so the cost model's error is unknown; try smaller --sizes."
        return
    times = count(sum(len(row.measured) for row in report.rows), "measured time")
    yield f"The cost model's median error is {_percent(error)}, over {times}."
    if len(report.plans) > 1:
        ratios = report.routing()
        worst = max(ratios, key=ratios.__getitem__)
        if ratios[worst] > 1:
            yield (
                "Against the best plan at each size, the router took at worst "
                f"{_excess(ratios[worst])}{_at(report, worst)}."
            )
        else:
            yield "The router was never slower than the best plan."


def _everywhere(report: Report) -> str:
    return "at every size" if len(report.rows) > 1 else "at this size"


def _where(report: Report, sizes: Collection[int]) -> str:
    """With neighbours joined: at 8 to 50 and 700 tokens."""
    if len(sizes) == len(report.rows):
        return _everywhere(report)
    every = (row.tokens for row in report.rows)
    runs = [list(run) for chosen, run in groupby(every, sizes.__contains__) if chosen]
    spans = [f"{run[0]:,} to {run[-1]:,}" if run[1:] else f"{run[0]:,}" for run in runs]
    return f"at {listed(spans)} {report.unit}s"


def _at(report: Report, tokens: int) -> str:
    return f" (at {count(tokens, report.unit)})"


def _cost(report: Report, losses: dict[int, float]) -> str:
    least, *others = sorted(losses, key=losses.__getitem__)
    if not others:
        return _excess(losses[least])
    most = others[-1]
    low, high = (f"{_excess(losses[size])}{_at(report, size)}" for size in (least, most))
    return f"from {low} to {high}"


def _excess(ratio: float) -> str:
    return f"{_percent(ratio - 1)} longer" if ratio < 2 else f"{ratio:,.1f} times as long"


def _percent(share: float) -> str:
    return f"{share:,.{1 if share < 0.0995 else 0}%}"
