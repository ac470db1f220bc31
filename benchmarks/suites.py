"""Who races on what, and the target that each figure must reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tokenizers import Tokenizer

from benchmarks import workloads
from benchmarks.contestants import Contestant
from benchmarks.contestants.batching import CPUS
from benchmarks.results import Key, Rule, Target
from benchmarks.workloads import Workload

CPU_SUITES = ("cpu-query", "cpu-bulk")
GPU_SUITES = ("gpu-query", "gpu-bulk", "gpu-text")
STARTUP_SUITES = ("cpu-startup", "gpu-startup")
# They share loads. The heavy ones come last, as the router remembers its timings for a while.
PIPELINE_SUITES = (
    "pipeline-router",
    "pipeline-overhead",
    "pipeline-contended",
    "pipeline-bulk",
    "pipeline-async",
)
PREFILTER_SUITES = ("prefilter-speed", "prefilter-quality")
PREEMPTION_SUITES = ("preemption-gpu", "preemption-amx", "preemption-guest", "preemption-cpu")
SERVING_SUITES = (
    "serving-overhead",
    "serving-batch",  # before other bulk work has grown the heaps that it watches
    "serving-tail",
    "serving-bulk",
    "serving-soak",
)
GENERATION_SUITES = (
    "generation-speed",
    "generation-batch",
    "generation-priority",
    "generation-mixed",
)
VISION_SUITES = ("vision-cpu", "vision-gpu")
SUITES = (
    *(*CPU_SUITES, *GPU_SUITES, "scaling", *STARTUP_SUITES),
    *(*PIPELINE_SUITES, *PREFILTER_SUITES, *PREEMPTION_SUITES, *SERVING_SUITES),
    "file",
    "ray",
    "tokenizing",
    "sycl-bulk",
    *GENERATION_SUITES,
    *VISION_SUITES,
)
# The soak takes ten minutes and more, and SYCL needs `make sycl`, so they run only when named.
DEFAULT_SUITES = tuple(suite for suite in SUITES if suite not in ("serving-soak", "sycl-bulk"))
SMALL_ONLY = (
    "gpu-text",
    "tokenizing",
    "scaling",
    *STARTUP_SUITES,
    *PREFILTER_SUITES,
    "generation-mixed",
)
GROUPS = {
    "cpu": CPU_SUITES,
    "gpu": GPU_SUITES,
    "startup": STARTUP_SUITES,
    "pipeline": (*PIPELINE_SUITES, "prefilter-speed"),
    "prefilter": PREFILTER_SUITES,
    "preemption": PREEMPTION_SUITES,
    "serving": SERVING_SUITES,
    "generation": GENERATION_SUITES,
    "vision": VISION_SUITES,
}
DECODERS = ("smollm2-q8_0", "smollm2-q4_0", "smollm2-q4_k_m", "1b-bf16", "1b-q8_0", "1b-q4_0")
MECHANISMS = (
    "gate",
    "forced",
    "helper",
    "switch",
    "queue",
    "priority",
    "reserve",
    "process",
    "slicing",
)
GUESTS = ("eager", "compiled")
GAP_SECONDS = 0.010

OURS_FP32 = Contestant("crosslane", "cpu", "fp32")
OURS_BF16 = Contestant("crosslane", "cpu", "bf16")
OURS_INT8 = Contestant("crosslane", "cpu", "int8")
ORT_FP32 = Contestant("onnxruntime", "cpu", "fp32")
ORT_INT8 = Contestant("onnxruntime", "cpu", "int8")
AMX_PEERS = (Contestant("openvino", "cpu", "bf16"), Contestant("pytorch", "cpu", "bf16"), ORT_FP32)
OURS_GPU = Contestant("crosslane", "cuda", "fp16")
OURS_GRAPH = Contestant("crosslane-graph", "cuda", "fp16")
OURS_RESIDENT = Contestant("crosslane-resident", "cuda", "fp16")
OURS_FP8 = Contestant("crosslane", "cuda", "fp8")
OURS_SYCL = Contestant("crosslane", "sycl", "fp32")
COMPILED = Contestant("torch.compile", "cuda", "fp16")
SBERT_GPU = Contestant("sentence-transformers", "cuda", "fp16")


@dataclass(frozen=True)
class Event:
    """A race before its texts are written."""

    work: str
    model: str
    workload: Callable[[Tokenizer], Workload]
    contestants: tuple[Contestant, ...]
    targets: tuple[Target, ...]


def events(suite: str, model: str, amx: bool) -> Iterator[Event]:
    small = model == "small"
    match suite:
        case "cpu-query":
            for work, pause in (("back to back", 0.0), ("10 ms gaps", GAP_SECONDS)):
                goals = (
                    [(OURS_BF16, 7.0 if small else 3.0, AMX_PEERS)]
                    if amx
                    else [(OURS_FP32, 1.5, (ORT_FP32,)), (OURS_INT8, 1.5, (ORT_INT8,))]
                )
                queries = partial(workloads.queries, pause=pause)
                yield _speedups(f"cpu-query, {work}", model, queries, goals)
        case "cpu-bulk":
            goals = (
                [
                    (OURS_BF16, 2.5 if small else 2.0, AMX_PEERS),
                    (OURS_INT8, 4.0 if small else 3.5, (*AMX_PEERS, ORT_INT8)),
                ]
                if amx
                else [(OURS_FP32, 1.1, (ORT_FP32,)), (OURS_INT8, 1.3, (ORT_INT8,))]
            )
            texts = max(CPUS, 4) * (16 if small else 8)
            yield _speedups(suite, model, partial(workloads.ladder, texts=texts), goals)
        case "sycl-bulk":
            ladder = partial(workloads.ladder, texts=max(CPUS, 4) * 8)
            yield _speedups(suite, model, ladder, [(OURS_SYCL, 0.25, (OURS_FP32,))])
        case "gpu-query":
            ours = Key(suite, model, OURS_GPU.name)
            target = Target(ours, Rule.CEILING, 0.4e-3 if small else 0.75e-3)
            yield Event(suite, model, workloads.queries, (OURS_GPU, SBERT_GPU), (target,))
            goals = [(ours, 1.5, (COMPILED,)) for ours in (OURS_GPU, OURS_GRAPH, OURS_RESIDENT)]
            yield _speedups("gpu-query, from ids", model, workloads.queries_as_ids, goals)
            if amx and small:
                goals = [(OURS_INT8, 1.0, (OURS_GRAPH,))]
                yield _speedups("gpu-query, beside AMX", model, workloads.queries, goals)
        case "gpu-bulk":
            equal, mixed = (
                Key(f"gpu-bulk, {lengths} lengths", model, OURS_GPU.name)
                for lengths in ("equal", "mixed")
            )
            batches = partial(workloads.full_batches, mixed=False)
            goals = [(OURS_GPU, 1.15, (COMPILED,)), (OURS_FP8, 1.5, (COMPILED,))]
            yield _speedups(equal.work, model, batches, goals)
            batches = partial(workloads.full_batches, mixed=True)
            target = Target(mixed, Rule.SPEEDUP, 0.85, (equal,))
            yield Event(mixed.work, model, batches, (OURS_GPU,), (target,))
        case "gpu-text" if small:
            corpus = partial(workloads.corpus, texts=4096)
            yield _speedups(suite, model, corpus, [(OURS_GPU, 10.0, (SBERT_GPU,))])


def startup(suite: str) -> tuple[tuple[Contestant, ...], Target]:
    """Both sides load as a newcomer would, with their default precision."""
    device, bound = ("cpu", 3.0) if suite == "cpu-startup" else ("cuda", 1.0)
    pair = Contestant("crosslane", device, "auto"), Contestant(SBERT_GPU.engine, device, "auto")
    ours, theirs = (Key(suite, "small", contestant.name) for contestant in pair)
    return pair, Target(ours, Rule.SPEEDUP, bound, (theirs,))


def scaling(lines: int) -> tuple[Target, Target]:
    """The targets for time and for memory. Each one's rival is the shorter file."""

    def growth(measure: str, bound: float) -> Target:
        short, long = (
            Key(f"scaling, {measure}", "small", f"{count} lines") for count in (lines, 10 * lines)
        )
        return Target(long, Rule.GROWTH, bound, (short,))

    return growth("time", 11.0), growth("peak memory", 1.1)


def _speedups(
    work: str,
    model: str,
    workload: Callable[[Tokenizer], Workload],
    goals: list[tuple[Contestant, float, tuple[Contestant, ...]]],
) -> Event:
    def key(contestant: Contestant) -> Key:
        return Key(work, model, contestant.name)

    entered = [ours for ours, _, _ in goals] + [peer for _, _, peers in goals for peer in peers]
    targets = tuple(
        Target(key(ours), Rule.SPEEDUP, bound, tuple(map(key, peers)))
        for ours, bound, peers in goals
    )
    return Event(work, model, workload, tuple(dict.fromkeys(entered)), targets)
