"""The figures and targets of a batch's rate and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from benchmarks.preemption.records import Summary
from benchmarks.report import show_cost
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.serving.batch.corpus import Input
from benchmarks.serving.batch.peer import Embedded

LEAST_SHARE = 0.8  # of the peer's rate
_MOST_GROWTH = 100e6  # bytes: half of the full input, and a fifth of its output
PEER, BESIDE, ALONE = "Model.embed", "batch, beside the queries", "batch, alone"
PHASES = "upload", "run", "download"

Peaks = dict[str, int]  # bytes, for each of PHASES


def rate(peer: Embedded, runs: Sequence[float], check: Figure) -> Figure:
    """`runs` has the seconds that each took over the peer's texts."""
    rounds = [seconds / peer.tokens for seconds in runs]
    setting = f"{peer.tokens:,} tokens in {', '.join(f'{seconds:.2f}' for seconds in runs)} s"
    unit = Unit.SECONDS_PER_TOKEN
    return replace(check, cost=fmean(rounds), unit=unit, rounds=rounds, setting=setting)


def rates(model: str, rows: Mapping[str, Figure]) -> Summary:
    """The batch is held to the target with the queries beside it, which only slow it."""
    key = partial(Key, "serving-batch, rate", model)
    target = Target(key(BESIDE), Rule.SPEEDUP, LEAST_SHARE, (key(PEER),))
    return {key(name): figure for name, figure in rows.items()}, [target], []


def memory(model: str, before: int, rows: Sequence[tuple[Input, Peaks]]) -> Summary:
    """Every row is counted from `before`, so a heap that one batch grew does not hide the next."""
    figures, table = {}, [("peak RSS over that before", *PHASES)]
    for given, peaks in rows:
        name = f"{given.lines:,} lines, {given.size / 1e6:.0f} MB"
        growth = [peaks[phase] - before for phase in PHASES]
        setting = f"over {show_cost(before, Unit.BYTES)}, of the server and its helpers"
        key = Key("serving-batch, memory", model, name)
        figures[key] = Figure(max(growth), Unit.BYTES, setting=setting)
        table.append((name, *(show_cost(each, Unit.BYTES) for each in growth)))
    return figures, [Target(key, Rule.CEILING, _MOST_GROWTH, unit=Unit.BYTES)], table
