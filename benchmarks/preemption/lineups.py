"""Each suite's rows, and what they must reach."""

from dataclasses import dataclass

from benchmarks.options import Options
from benchmarks.preemption.rounds import Job, Served

SERVER, RESERVED, OTHER = "server", "reserved", "other"
RESERVE = 0.1

ROUTED, ON_GPU = Served("base", "auto"), Served("base", "gpu")
SMALL_ROUTED, SMALL_ON_CPU = Served("small", "auto"), Served("small", "cpu")
CPU_ONLY = Served("small", "auto", has_gpu=False)
OFFLINE, OFFLINE_ON_GPU = Job(SERVER, ROUTED), Job(SERVER, ON_GPU)

IDLE, ALONE = "idle", "offline work alone"


@dataclass(frozen=True)
class Row:
    name: str
    queried: Served | None = None
    job: Job | None = None
    host: str = SERVER  # of the queries
    floor: float | None = None
    # It takes turns with the others, in rounds. If not, it runs once, on a quarter of the queries.
    interleaved: bool = False
    alone: str = ALONE  # the row that its job's rate is a share of
    slack: float | None = None  # the most seconds by which its p99 may exceed the idle one
    growth: float | None = None  # or the most times
    keeps: float | None = None  # the least share of its job's rate alone
    times_yields: bool = False


@dataclass(frozen=True)
class Lineup:
    suite: str
    model: str
    rows: tuple[Row, ...]
    remark: str
    busy: Job | None = None  # that must keep the GPU busy
    switched: tuple[Job, ...] = ()  # that take turns to be suspended and resumed


# The idle queries are held to the GPU. Any that the router sent to the CPU would flatter the rest.
_IDLE = Row(IDLE, ON_GPU, interleaved=True)
_ALONE = Row(ALONE, job=OFFLINE, interleaved=True)
_GATED = {"interleaved": True, "slack": 0.3e-3, "keeps": 0.88, "times_yields": True}
# Time slicing is last, as the router remembers a contended GPU for a while.
MECHANISM_ROWS = {
    "gate": Row("gate, queries routed", ROUTED, OFFLINE, **_GATED),
    "forced": Row("gate, queries on the GPU", ON_GPU, OFFLINE_ON_GPU, **_GATED),
    "helper": Row(
        "gate, no native tokenizer", ON_GPU, OFFLINE_ON_GPU._replace(doubtful=True), **_GATED
    ),
    "queue": Row("one queue", ON_GPU, Job(SERVER, ON_GPU, "online")),
    "priority": Row("stream priority alone", ON_GPU, OFFLINE_ON_GPU, floor=1.0),
    "reserve": Row(f"{RESERVE:.0%} of the SMs reserved", ON_GPU, Job(RESERVED, ON_GPU), RESERVED),
    "process": Row("gate, job in another process", ON_GPU, Job(OTHER, ON_GPU)),
    "slicing": Row("plain time slicing", ON_GPU, Job(OTHER, ON_GPU, "online")),
}


def lineup(suite: str, options: Options) -> Lineup:
    match suite:
        case "preemption-gpu":
            return _gpu(suite, options.mechanisms)
        case "preemption-guest":
            return _guest(suite, options.guests)
        case "preemption-amx":
            return _amx(suite)
    return _cpu(suite)


def _gpu(suite: str, mechanisms: list[str]) -> Lineup:
    rows = [row for name, row in MECHANISM_ROWS.items() if name in mechanisms]
    if rows:
        unsliced = Row("the same at online priority", job=Job(SERVER, ON_GPU, "online"))
        rows = [_ALONE, unsliced, _IDLE, *rows]
    switched = (OFFLINE, OFFLINE_ON_GPU) if "switch" in mechanisms else ()
    remark = "queries are on the GPU unless routed"
    return Lineup(suite, "base", tuple(rows), remark, OFFLINE, switched)


def _guest(suite: str, guests: list[str]) -> Lineup:
    rows = [_IDLE]
    for mode in guests:
        plain, guest, alone = Job(f"{mode}-plain"), Job(f"{mode}-guest"), f"{mode}, alone"
        goals = {"interleaved": True, "slack": 0.5e-3, "keeps": 0.85}
        rows += [
            Row(alone, job=plain, interleaved=True, alone=alone),
            Row(f"{mode}, a guest with no queries", job=guest, alone=alone),
            Row(f"{mode}, a guest", ROUTED, guest, alone=alone, **goals),
            Row(f"{mode}, time-sliced", ON_GPU, plain, alone=alone),
        ]
    remark = "queries are routed beside a guest; torch.compile is given each encoder layer"
    return Lineup(suite, "base", tuple(rows), remark)


def _amx(suite: str) -> Lineup:
    rows = (
        _ALONE,
        Row("idle, routed", SMALL_ROUTED),
        Row("idle, on the CPU", SMALL_ON_CPU),
        Row("routed", SMALL_ROUTED, OFFLINE, interleaved=True, keeps=0.95),
        Row("on the CPU", SMALL_ON_CPU, OFFLINE, interleaved=True, keeps=0.95),
    )
    return Lineup(suite, "small", rows, "the offline work is base's, on the GPU")


def _cpu(suite: str) -> Lineup:
    offline = Job(SERVER, CPU_ONLY)
    rows = (
        Row(ALONE, job=offline, interleaved=True),
        Row(IDLE, CPU_ONLY, interleaved=True),
        Row("gate", CPU_ONLY, offline, interleaved=True, growth=1.5),
        Row("one queue", CPU_ONLY, Job(SERVER, CPU_ONLY, "online")),
    )
    return Lineup(suite, "small", rows, "that is a tenth of what this CPU can answer, or less")
