"""What each pipeline suite must reach, and the names of the figures that are held to it."""

from functools import partial
from itertools import product

from benchmarks.results import Key, Rule, Target, Unit
from benchmarks.suites import GAP_SECONDS

MODEL_ERROR = "cost model, median error"
ROUTER_LOSS = "router, worst loss to a fixed plan"
GPU_SHARE = "GPU computing, of the wall time"
ASYNC_RATE = "asyncio callers"
ROUTED_TAIL, GPU_ONLY_TAIL = "auto, p99 beside the hog", "GPU only, p99 beside the hog"
# Each one's device, method, and pause before a call.
OVERHEADS = {
    f"{device}, {method}, {pace}": (device, method, pause)
    for device, method, (pace, pause) in product(
        ("auto", "cpu"), ("embed", "aembed"), (("back to back", 0.0), ("10 ms gaps", GAP_SECONDS))
    )
}


def targets(suite: str, model: str) -> list[Target]:
    key = partial(Key, suite, model)
    match suite:
        case "pipeline-router":
            names = MODEL_ERROR, ROUTER_LOSS
            return [Target(key(name), Rule.CEILING, 0.1, unit=Unit.SHARE) for name in names]
        case "pipeline-bulk":
            return [Target(key(GPU_SHARE), Rule.FLOOR, 0.95, unit=Unit.SHARE)]
        case "pipeline-async":
            return [Target(key(ASYNC_RATE), Rule.FLOOR, 20_000, unit=Unit.PER_SECOND)]
        case "pipeline-overhead":
            return [Target(key(name), Rule.CEILING, 0.1e-3) for name in OVERHEADS]
        case "pipeline-contended" if model == "small":
            return [Target(key(ROUTED_TAIL), Rule.SPEEDUP, 2.3, (key(GPU_ONLY_TAIL),))]
    return []
