"""The share of the wall time in which the GPU computes, when it is fed a long stream of ids."""

import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from statistics import median

import numpy as np

from benchmarks.pipeline import Outcome
from benchmarks.pipeline.rig import Rig, counting_routes, show_routes
from benchmarks.pipeline.spans import busy_seconds, tracing
from benchmarks.pipeline.targets import GPU_SHARE
from benchmarks.results import Figure, Unit
from benchmarks.workloads import MEAN_LENGTH, mixed_lengths
from crosslane.engine.calls import run_batch
from crosslane.program import Batch

_TRIAL_BATCHES = 8
_FORCED_SHARE = "the same, with the GPU's plan forced"


def measure(rig: Rig) -> Outcome:
    model, options = rig.routed, rig.options
    deployment, words = model._deployment, rig.checkpoint.tokenizer().get_vocab_size()
    gpu = next(plan for plan in deployment.plans if plan.name == model.device)
    trial = stream(int(_TRIAL_BATCHES * gpu.max_tokens * min(options.seconds, 1)), words)
    for _ in range(2):  # the first wakes the GPU
        start = time.perf_counter()
        run_batch(deployment, trial, gpu)
        rate = trial.token_count / (time.perf_counter() - start)
    batch = stream(int(rate * options.seconds), words)

    # Each way has a plan, and the name of its share if it is traced.
    ways = {
        "untraced": (None, None),
        "traced": (None, GPU_SHARE),
        "traced, the GPU's plan forced": (gpu, _FORCED_SHARE),
    }
    figures = {name: Figure(unit=Unit.SHARE) for name in (GPU_SHARE, _FORCED_SHARE)}
    figures |= {name: Figure(unit=Unit.SECONDS_PER_TOKEN) for name in ways}
    routes: dict[str, Counter[str]] = defaultdict(Counter)
    for name, (plan, share) in [*ways.items()] * options.rounds:
        with counting_routes(model, routes[name]), tracing() if share else nullcontext() as spans:
            start = time.perf_counter()
            rows = run_batch(deployment, batch, plan)
            wall = time.perf_counter() - start
        figures[name].rounds.append(wall / batch.token_count)
        figures[name].setting = f"batches: {show_routes(routes[name])}"
        rig.check_rows(figures[name], batch, rows)
        del rows  # or the next round would be charged for freeing them
        if share:
            figures[share].rounds.append(busy_seconds(spans, model.device) / wall)
            figures[share].problem = figures[name].problem
    for figure in figures.values():
        figure.cost = median(figure.rounds)
    figures[GPU_SHARE].setting = f"{batch.token_count:,} tokens in one call"
    return Outcome(figures)


def stream(tokens: int, words: int) -> Batch:
    """About so many random ids, in sequences of 8 to 248."""
    lengths = mixed_lengths(2 * max(tokens // (2 * MEAN_LENGTH), 1), seed=0)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    rows = np.zeros((3, count := int(offsets[-1])), np.int32)
    rows[0] = np.random.default_rng(0).integers(words, size=count, dtype=np.int32)
    rows[2] = np.arange(count, dtype=np.int32) - np.repeat(offsets[:-1], lengths)
    return Batch(rows, offsets)
