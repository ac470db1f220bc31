"""How well the cost model predicts each plan, and how near the router comes to the best of them."""

import time
from collections.abc import Sequence
from statistics import median
from unittest.mock import patch

from benchmarks import BenchmarkError
from benchmarks.pipeline import Outcome
from benchmarks.pipeline.rig import Rig, require_gpu
from benchmarks.pipeline.targets import MODEL_ERROR, ROUTER_LOSS
from benchmarks.results import Figure, Unit
from crosslane import Model
from crosslane.engine import calibration, planning
from crosslane.engine.calls import run_batch
from crosslane.engine.loading import open_model
from crosslane.engine.survey import Row, survey

UNCALIBRATED = (12, 24, 50, 100, 200, 400, 750, 1500, 3000, 6000, 11_000, 23_000)
_POWERS = (8, 16, 128, 1024, 32_768)  # these count for the router, but not for the cost model
_CHECKED_TOKENS = 24, 750


def measure(rig: Rig) -> Outcome:
    model, loads = _load_uncalibrated(rig)
    with model:
        rows = list(survey(model, sorted(UNCALIBRATED + _POWERS), 2 * rig.options.seconds))
        figures = summarize(rows)
        deployment = model._deployment
        for tokens in _CHECKED_TOKENS:
            batch = calibration.sample_batch(deployment.lanes[0], tokens)
            for plan in (*deployment.every_plan, None):
                answer = run_batch(deployment, batch, plan)
                rig.check_rows(figures[MODEL_ERROR if plan else ROUTER_LOSS], batch, answer)
    start = time.perf_counter()
    kept = ", ".join(rig.routed.status().batches)
    remark = f"with the imports done; it keeps the plans {kept}"
    loads["load, calibration cached"] = Figure(time.perf_counter() - start, setting=remark)
    return Outcome(figures | loads, _table(rows))


def summarize(rows: Sequence[Row]) -> dict[str, Figure]:
    errors: dict[str, list[float]] = {}
    for row in rows:
        if row.tokens in UNCALIBRATED:
            for plan in row.measured:
                errors.setdefault(plan, []).append(abs(_error(row, plan)))
    if not errors:
        raise BenchmarkError("every plan was too slow to time; raise --seconds")

    def typical(values: list[float]) -> Figure:
        remark = f"of {len(values)}; the worst is {max(values):.0%}"
        return Figure(median(values), Unit.SHARE, setting=remark)

    figures = {MODEL_ERROR: typical([error for each in errors.values() for error in each])}
    figures |= {f"cost model, {plan}": typical(each) for plan, each in errors.items()}
    worst = max((row for row in rows if row.measured), key=_loss)
    remark = f"at {worst.tokens:,} tokens, where it chose {worst.choice}"
    figures[ROUTER_LOSS] = loss = Figure(_loss(worst), Unit.SHARE, setting=remark)
    if untimed := [row.tokens for row in rows if not row.measured]:
        loss.setting += f"; NOT TIMED at {untimed}, as every plan was too slow for --seconds"
    return figures


def _load_uncalibrated(rig: Rig) -> tuple[Model, dict[str, Figure]]:
    """The worker starts with no profiles. Calibration is timed apart from the rest of the load."""
    seconds, disturbed = [], []

    def calibrate(*arguments):
        start = time.perf_counter()
        profile, undisturbed = calibration.calibrate(*arguments)
        seconds.append(time.perf_counter() - start)
        disturbed.append(not undisturbed)
        return profile, undisturbed

    start = time.perf_counter()
    with patch.object(planning, "calibrate", calibrate):
        model = require_gpu(open_model(rig.checkpoint.folder, rig.every_device, keep_all=True))
    whole = time.perf_counter() - start
    remark = f"{len(seconds)} lanes, of which {sum(disturbed)} were disturbed and so not cached"
    return model, {
        "calibration": Figure(sum(seconds), setting=remark),
        "load, first": Figure(whole, setting="with imports, calibration and any kernel tuning"),
    }


def _error(row: Row, plan: str) -> float:
    return row.predicted[plan] / row.measured[plan] - 1


def _loss(row: Row) -> float:
    return row.routed / min(row.measured.values()) - 1


def _table(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    def cell(row: Row, plan: str) -> str:
        predicted = f"{1e3 * row.predicted[plan]:.3f}"
        if plan not in row.measured:
            return f"{predicted} / not run"
        return f"{predicted} / {1e3 * row.measured[plan]:.3f} {_error(row, plan):+.0%}"

    plans = list(rows[0].predicted)
    table = [
        ("tokens", *plans, "routed", "loss", "choice"),
        ("", *["predicted / measured ms"] * len(plans), "ms", "", ""),
    ]
    for row in rows:
        routed = (f"{1e3 * row.routed:.3f}", f"{_loss(row):+.1%}") if row.measured else ("", "")
        table.append((f"{row.tokens:,}", *(cell(row, p) for p in plans), *routed, row.choice))
    return table
