"""Each plan's predicted and measured time, and the router's, over a range of batch sizes."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from crosslane.engine.calibration import sample_batch
from crosslane.engine.calls import run_batch
from crosslane.engine.deployment import Deployment
from crosslane.engine.model import Model
from crosslane.program import Batch
from crosslane.scheduling import Plan
from crosslane.scheduling.router import finish_time

_SEED = 1  # calibration's is 0
_ROUNDS = 3  # in each, the plans take turns
_REPEATS, _SECONDS_EACH = 25, 0.03  # for one plan in one round, whichever comes first


@dataclass(frozen=True)
class Row:
    """Seconds for one call on idle devices, from ids on the host to rows on the host."""

    tokens: int
    predicted: dict[str, float]  # by plan, from calibration alone
    measured: dict[str, float]  # without the plans that were predicted to take too long
    routed: float | None  # when the router chooses
    choice: str  # the plan that it chose most often


def survey(model: Model, sizes: Sequence[int], longest: float = 2.0) -> Iterator[Row]:
    """`model` comes from `open_model` with `keep_all`, and has run nothing yet."""
    deployment = model._deployment
    batches = [sample_batch(deployment.lanes[0], tokens, _SEED) for tokens in sizes]
    now = time.monotonic()
    predictions = [
        {plan.name: finish_time(plan, batch, now) - now for plan in deployment.plans}
        for batch in batches
    ]
    for batch, predicted in zip(batches, predictions, strict=True):
        plans = [plan for plan in deployment.plans if predicted[plan.name] <= longest]
        contestants: list[Plan | None] = [*plans, None] if plans else []
        times: dict[Plan | None, list[float]] = {plan: [] for plan in contestants}
        chosen = Counter({min(predicted, key=predicted.__getitem__): 0})
        for _ in range(_ROUNDS):
            for plan, seconds in times.items():
                before = Counter(deployment.status().batches)
                seconds += _time(deployment, batch, plan)
                if plan is None:
                    chosen.update(Counter(deployment.status().batches) - before)
        measured = {plan.name: median(times[plan]) for plan in plans}
        routed = median(times[None]) if plans else None
        yield Row(batch.token_count, predicted, measured, routed, chosen.most_common(1)[0][0])


def _time(deployment: Deployment, batch: Batch, plan: Plan | None) -> list[float]:
    """Back to back. The first call wakes the devices, and counts only if it is the one call."""
    times: list[float] = []
    while len(times) <= _REPEATS and sum(times) < _SECONDS_EACH:
        start = time.perf_counter()
        run_batch(deployment, batch, plan)
        times.append(time.perf_counter() - start)
    return times[1:] or times
