"""What the engine adds to a lone query, over tokenizing, running the lane and normalizing.

The two take turns in short blocks. A direct block goes to the same plans, in the same order, as
the router chose for the block before it, and each call is compared with its twin.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

from benchmarks.pipeline import Outcome
from benchmarks.pipeline.rig import Rig, show_routes
from benchmarks.pipeline.targets import OVERHEADS
from benchmarks.results import Figure
from crosslane import Model
from crosslane.program import Floats, _rows
from crosslane.scheduling import Plan

_BLOCK = 10  # calls


class _Call(NamedTuple):
    text: str
    vector: Floats
    plan: Plan
    seconds: float


def measure(rig: Rig) -> Outcome:
    models, texts = {"auto": rig.routed, "cpu": rig.cpu_only}, cycle(rig.queries)
    figures = {}
    for name, (device, method, pause) in OVERHEADS.items():
        seconds = rig.options.seconds * (2 if pause else 0.5)
        ours, direct = asyncio.run(_alternate(models[device], method, texts, pause, seconds))
        added = median(a.seconds - b.seconds for a, b in zip(ours, direct, strict=True))
        whole, bare = (1e3 * median(call.seconds for call in calls) for calls in (ours, direct))
        routes = show_routes(Counter(call.plan.name for call in ours))
        figures[name] = Figure(added, setting=f"{whole:.3f} ms against {bare:.3f} ms; {routes}")
        for calls in (ours, direct):
            rig.check_texts(figures[name], {call.text: call.vector for call in calls[-_BLOCK:]})
    return Outcome(figures)


async def _alternate(
    model: Model, method: str, texts: Iterator[str], pause: float, seconds: float
) -> tuple[list[_Call], list[_Call]]:
    """The first block of each warms up, and is dropped."""
    ours: list[_Call] = []
    direct: list[_Call] = []
    end = time.perf_counter() + seconds
    while len(ours) <= _BLOCK or time.perf_counter() < end:
        ours += [await _through_engine(model, method, t, pause) for t in islice(texts, _BLOCK)]
        direct += [_directly(model, call.plan, next(texts), pause) for call in ours[-_BLOCK:]]
    return ours[_BLOCK:], direct[_BLOCK:]


async def _through_engine(model: Model, method: str, text: str, pause: float) -> _Call:
    before = {plan: plan.batches for plan in model._deployment.every_plan}
    if pause:
        time.sleep(pause)
    start = time.perf_counter()
    vector = model.embed([text]) if method == "embed" else await model.aembed([text])
    seconds = time.perf_counter() - start
    (plan,) = (plan for plan, batches in before.items() if plan.batches != batches)
    return _Call(text, vector, plan, seconds)


def _directly(model: Model, plan: Plan, text: str, pause: float) -> _Call:
    pack, lanes, rows = model._packer.pack_texts, [stage.lane for stage in plan.stages], None
    if pause:
        time.sleep(pause)
    start = time.perf_counter()
    batch = pack([text]).batch
    for lane in lanes:
        rows = lane.run(batch, rows)
    _rows.deliver(rows, rows, 0, True)
    return _Call(text, rows, plan, time.perf_counter() - start)
