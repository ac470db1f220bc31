"""The workers that some suites need, made ready together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks import BenchmarkError
from benchmarks.contestants.batching import CPUS
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.preemption.lineups import CPU_ONLY, ON_GPU, RESERVE, RESERVED, SERVER, Lineup
from benchmarks.preemption.rounds import Job, Served
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.worker import Worker

_AS_GUEST = ("-m", "crosslane", "offline", "--")
# Each takes about a second: the texts of one call.
_GPU_TEXTS, _DRY_TEXTS, _TEXTS_PER_CPU = 2**14, 2**6, 2**6
# What is timed while it loads is timed alone: kernels while nothing else uses the GPU, and the
# router's calibration while nothing else runs at all.
_STAGES = (
    "importing, and choosing kernels",
    "loading and compiling in the other processes",
    "calibrating the router",
)

_Request = tuple[object, ...]  # a method's name, and its arguments


@dataclass(frozen=True)
class _Role:
    runner: str
    stages: tuple[tuple[_Request, ...], ...]  # its requests in each
    wrapper: tuple[str, ...] = ()


class Crew:
    def __init__(
        self,
        options: Options,
        launcher: Launcher,
        report: Report,
        checkpoints: Mapping[str, Checkpoint],
        lineups: Sequence[Lineup],
    ) -> None:
        self._options, self._launcher, self._report = options, launcher, report
        self._checkpoints, self._prefix = checkpoints, lineups[0].suite
        rows = [row for lineup in lineups for row in lineup.rows]
        jobs = [row.job for row in rows]
        jobs += [job for lineup in lineups for job in (lineup.busy, *lineup.switched)]
        jobs = list(dict.fromkeys(filter(None, jobs)))
        queried = list(dict.fromkeys((row.host, row.queried) for row in rows if row.queried))
        self._roles = {
            name: self._role(
                name,
                [served for host, served in queried if host == name],
                [job for job in jobs if job.host == name],
            )
            for name in dict.fromkeys([SERVER, *(job.host for job in jobs)])
        }
        self._workers: dict[str, Worker] = {}
        self._starts: Counter[str] = Counter()
        self._unfit: set[str] = set()  # those that failed to start

    def start(self, names: Sequence[str] = ()) -> None:
        roles = {name: self._roles[name] for name in names or self._roles}
        for name, role in roles.items():
            self._starts[name] += 1
            log = f"{self._prefix}-{name}-{self._starts[name]}"
            self._workers[name] = Worker(self._launcher, log, role.runner, role.wrapper)
        for index, stage in enumerate(_STAGES):
            due = {name: list(role.stages[index]) for name, role in roles.items()}
            if any(due.values()):
                self._report.note(stage)
            for name, requests in due.items():
                if requests:
                    self._workers[name].send(*requests[0])
            for name, requests in due.items():  # the server first, as it has a second request
                self._hear(name, requests)

    def __getitem__(self, name: str) -> Worker:
        """One that has hung or crashed in a row is started again for the others."""
        if self._workers[name].is_closed and name not in self._unfit:
            self._report.note(f"starting {name} again")
            self.start([name])
        return self._workers[name]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _hear(self, name: str, requests: list[_Request]) -> None:
        if not requests or name in self._unfit:
            return
        worker = self._workers[name]
        try:
            worker.receive()
            for request in requests[1:]:
                worker.call(*request)
        except BenchmarkError as error:
            self._report.note(f"{name} could not start: {error}")
            self._unfit.add(name)
            worker.close(error)

    def _role(self, name: str, queried: list[Served], jobs: list[Job]) -> _Role:
        on_gpu = self._options.accelerator == "cuda"
        if jobs and jobs[0].model is None:
            mode, _, manner = name.partition("-")
            opening = ("open", "cuda" if on_gpu else "cpu", mode == "compiled")
            wrapper = _AS_GUEST if manner == "guest" else ()
            return _Role(f"{__package__}.training:Trainer", ((opening,), (("load",),), ()), wrapper)

        def loading(calibrated: bool) -> tuple[_Request, ...]:
            def is_due(served: Served) -> bool:
                return (served.has_gpu and served.plan == "auto") == calibrated

            due = [*filter(is_due, queried)], [job for job in jobs if is_due(job.model)]
            return (("load", *due),) if any(due) else ()

        if CPU_ONLY in queried:
            bulk = CPU_ONLY, _TEXTS_PER_CPU * CPUS
        else:
            bulk = ON_GPU, _GPU_TEXTS if on_gpu else _DRY_TEXTS
        reserve = RESERVE if name == RESERVED else None
        opening = ("open", self._options, self._checkpoints, *bulk, reserve)
        if name == SERVER:
            stages = (opening, *loading(False)), (), loading(True)
        else:
            stages = (opening,), loading(False), loading(True)
        return _Role(f"{__package__}.server:Server", stages)
