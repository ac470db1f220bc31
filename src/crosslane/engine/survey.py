"""Each plan's predicted and measured time, and the router's, over a range of batch sizes."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from crosslane.backends.base import Backend, Lane, Worked
from crosslane.engine.calibration import sample_batch
from crosslane.engine.calls import run_batch
from crosslane.engine.deployment import Deployment
from crosslane.engine.model import Model
from crosslane.engine.planning import deploy
from crosslane.preemption._gate import Gate
from crosslane.program import Batch, Builder, Floats, Program
from crosslane.scheduling import Plan
from crosslane.scheduling.router import finish_time

_SEED = 1  # calibration's is 0
_IDLE_TOKENS = 2**14
_ROUNDS = 3  # in each, the plans take turns
_REPEATS, _SECONDS_EACH = 25, 0.03  # for one plan in one round, whichever comes first


@dataclass(frozen=True)
class Row:
    """Seconds for one call on idle devices, from ids on the host to rows on the host."""

    tokens: int  # or items, if the model takes those
    predicted: dict[str, float]  # by plan, from calibration alone
    measured: dict[str, float]  # without the plans that were predicted to take too long
    routed: float | None  # when the router chooses
    choice: str  # the plan that it chose most often


def survey(model: Model, sizes: Sequence[int], longest: float = 2.0) -> Iterator[Row]:
    """`model` comes from `open_model` with `keep_all`, and has run nothing yet.

    If it takes items, `sizes` count those.
    """
    deployment = model._deployment
    lane = deployment.lanes[0]
    each = 1 if lane.form is None else lane.max_length
    batches = [sample_batch(lane, size * each, _SEED) for size in sizes]
    offered, (per_stage, per_token) = deployment.plans + deployment.losers, _engine_time()

    def predict(plan: Plan, batch: Batch) -> float:
        now, scalar = time.monotonic(), per_stage * len(plan.stages) + per_token * batch.token_count
        return finish_time(plan, batch, now) - now + scalar

    predictions = [{plan.name: predict(plan, batch) for plan in offered} for batch in batches]
    has_choice = len(deployment.plans) > 1
    for batch, predicted in zip(batches, predictions, strict=True):
        plans = [plan for plan in offered if predicted[plan.name] <= longest]
        contestants: list[Plan | None] = [*plans, None] if has_choice and plans else [*plans]
        times: dict[Plan | None, list[float]] = {plan: [] for plan in contestants}
        chosen = Counter({min(predicted, key=predicted.__getitem__): 0})
        for _ in range(_ROUNDS):
            for plan, seconds in times.items():
                before = Counter(deployment.status().batches)
                seconds += _time(deployment, batch, plan)
                if plan is None:
                    chosen.update(Counter(deployment.status().batches) - before)
        measured = {plan.name: median(times[plan]) for plan in plans}
        routed = median(times[contestants[-1]]) if plans else None
        yield Row(
            batch.token_count // each, predicted, measured, routed, chosen.most_common(1)[0][0]
        )


class _Idle(Backend):
    """Its lanes take no time."""

    device = station = "idle"
    gate = Gate("")

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        return _IdleLane(program, _IDLE_TOKENS, _IDLE_TOKENS)

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        return self.compile(program)


class _IdleLane(Lane):
    def _forward(self, batch: Batch, rows: Floats | None, port: int) -> Worked:
        now = time.monotonic()
        return np.zeros((batch.sequence_count, 1), np.float32), now, now, now

    def _release(self) -> None:
        pass


def _engine_time() -> tuple[float, float]:
    """What the engine itself adds for a stage, and for a token.

    The router leaves these out, as no device changes them.
    """
    builder, table = Builder(max_length=128), np.zeros((1024, 1), np.float32)
    builder.embed(table, table)
    deployment = deploy("idle", builder.build(), [_Idle()], "auto", max_queue=1)
    batches = deployment.lanes[0].least_batch(), sample_batch(deployment.lanes[0], _IDLE_TOKENS)
    least, most = (median(_time(deployment, batch, None)) for batch in batches)
    return least, max(most - least, 0) / _IDLE_TOKENS


def _time(deployment: Deployment, batch: Batch, plan: Plan | None) -> list[float]:
    """Back to back. The first call wakes the devices, and counts only if it is the one call."""
    times: list[float] = []
    while len(times) <= _REPEATS and sum(times) < _SECONDS_EACH:
        start = time.perf_counter()
        run_batch(deployment, batch, plan)
        times.append(time.perf_counter() - start)
    return times[1:] or times
