"""Runs the preemption suites. Those that use the GPU share their workers, and so their loads."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from math import ceil

from benchmarks import BenchmarkError
from benchmarks.models import SHAPES, Checkpoint, find_checkpoints, toy
from benchmarks.options import Options
from benchmarks.pipeline.driver import poisson
from benchmarks.preemption.crew import Crew
from benchmarks.preemption.lineups import CPU_ONLY, SERVER, Lineup, Row, lineup
from benchmarks.preemption.records import Record, summarize, summarize_switches
from benchmarks.preemption.rounds import SETTLING, Job, Worked
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.suites import PREEMPTION_SUITES
from benchmarks.worker import Worker

_RATE = 100  # queries a second
_QUERIES = 2000  # in an interleaved row, for each of --seconds
_CPU_LOAD = 0.1  # the most of a CPU's time that queries take, where there is no GPU
_ALONE = 0.6  # the least seconds for which a job is timed alone, in a round
_BUSY_SECONDS, _SWITCH_SECONDS = 0.8, 1.8
_OVERRUN = 0.1  # seconds that a job in another process goes on past the schedule
_PATIENCE = 15  # seconds past a round's end, after which a worker has hung
_LEAST_BUSY = 0.9


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], found: Mapping[str, Checkpoint]) -> None:
        lineups = [lineup(suite, self.options) for suite in chosen if suite in PREEMPTION_SUITES]
        on_cpu = [each for each in lineups if each.suite == "preemption-cpu"]
        on_gpu = [each for each in lineups if each not in on_cpu]
        if on_gpu and self.options.accelerator != "cuda":
            stand_in = toy(self.options.cache, next(iter(found.values())))
            self._run(on_gpu, dict.fromkeys(SHAPES, stand_in))
        elif on_gpu and self.has_gpu:
            self._run(on_gpu, self._find([*SHAPES]))
        else:
            absent = Figure(problem="nvidia-smi finds no GPU; --accelerator reference is a dry run")
            for each in on_gpu:
                self.report.add({Key(each.suite, each.model, "crosslane"): absent}, [])
        if on_cpu:
            self._run(on_cpu, self._find(["small"]))

    def _find(self, sizes: list[str]) -> dict[str, Checkpoint]:
        """These suites say which models they use, whatever --models does."""
        options = self.options
        return find_checkpoints(sizes, options.cache, options.minilm, options.tokenizer)

    def _run(self, lineups: list[Lineup], checkpoints: Mapping[str, Checkpoint]) -> None:
        with closing(Crew(self.options, self.launcher, self.report, checkpoints, lineups)) as crew:
            crew.start()
            for each in lineups:
                if each.busy:
                    self._busy(crew, each)
                if each.rows:
                    self._rows(crew, each)
                if each.switched:
                    self._switches(crew, each)

    def _rows(self, crew: Crew, lineup: Lineup) -> None:
        rounds, rate = self.options.rounds, _rate(crew, lineup)
        queries = _QUERIES * self.options.seconds
        schedules = [arrivals(rate, ceil(queries / rounds), seed) for seed in range(rounds)]
        brief = arrivals(rate, ceil(queries / 4), rounds)
        longest = max(schedule[-1] for schedule in (*schedules, brief))
        interleaved = [row for row in lineup.rows if row.interleaved]
        turns = [
            (row, schedule)
            for index, schedule in enumerate(schedules)
            for row in interleaved[:: -1 if index % 2 else 1]
        ]
        turns += [(row, brief) for row in lineup.rows if not row.interleaved]

        self.report.note(
            f"timing {lineup.suite}: {rate} queries a second; {lineup.remark}; "
            "a row that no target depends on has a quarter of the queries"
        )
        records = {row.name: Record() for row in lineup.rows}
        try:
            for row, schedule in turns:
                if (record := records[row.name]).check.problem is not None:
                    continue
                try:
                    if row.queried is not None:
                        _ask(crew, row, schedule, record)
                    elif row.job.model is None and row.name == row.alone and not record.losses:
                        _alone(crew, row.job, longest + 2 * _OVERRUN, record)  # to compare losses
                    else:
                        _alone(crew, row.job, SETTLING + max(_ALONE, schedule[-1] / 4), record)
                except BenchmarkError as error:
                    record.fail(str(error))
                if record.check.problem is not None:
                    self.report.note(f"{row.name} failed: {record.check.problem}")
        finally:  # so that an interrupted suite shows what it has
            self.report.add(*summarize(lineup, records))

    def _busy(self, crew: Crew, lineup: Lineup) -> None:
        try:
            figure = crew[SERVER].call("busy_share", lineup.busy, _BUSY_SECONDS, within=_PATIENCE)
        except BenchmarkError as error:
            figure = Figure(unit=Unit.SHARE, problem=str(error))
        key = Key(f"{lineup.suite}, offline work alone", lineup.model, "GPU computing, of the time")
        self.report.add({key: figure}, [Target(key, Rule.FLOOR, _LEAST_BUSY, unit=Unit.SHARE)])

    def _switches(self, crew: Crew, lineup: Lineup) -> None:
        results = {}
        for name, count in (("one job", 1), ("ten jobs on two models", 10)):
            jobs = list(islice(cycle(lineup.switched), count))
            try:
                results[name] = crew[SERVER].call("switch", jobs, _SWITCH_SECONDS, within=_PATIENCE)
            except BenchmarkError as error:
                results[name] = [], Figure(problem=str(error))
        work = f"{lineup.suite}, suspend plus resume"
        self.report.add(*summarize_switches(work, lineup.model, results))


def arrivals(rate: float, timed: int, seed: int) -> list[float]:
    """Those that come while a round settles, and then so many more."""
    settling = [at for at in poisson(rate, ceil(rate), seed + 2**16) if at < SETTLING]
    return settling + [SETTLING + at for at in poisson(rate, timed, seed)]


def _rate(crew: Crew, lineup: Lineup) -> int:
    if all(row.queried != CPU_ONLY for row in lineup.rows):
        return _RATE
    try:
        seconds = crew[SERVER].call("query_seconds", CPU_ONLY, within=_PATIENCE)
    except BenchmarkError:  # each row will say why
        return _RATE
    return min(_RATE, max(int(_CPU_LOAD / seconds), 1))


def _alone(crew: Crew, job: Job, seconds: float, record: Record) -> None:
    worker = crew[job.host]
    start = time.monotonic()
    _start(worker, job, seconds)
    record.add(None, _finish(worker, job), (start + SETTLING, start + seconds))


def _ask(crew: Crew, row: Row, schedule: list[float], record: Record) -> None:
    server, job, limit = crew[row.host], row.job, 2 * schedule[-1] + _PATIENCE
    if job is None or job.host == row.host:
        asked, worked = server.call("ask", row.queried, schedule, job, row.floor, within=limit)
    else:
        worker = crew[job.host]
        if worker.is_closed or server.is_closed:
            (worker if worker.is_closed else server).receive()  # raises why
        _start(worker, job, schedule[-1] + _OVERRUN)
        try:
            asked, _ = server.call("ask", row.queried, schedule, None, row.floor, within=limit)
        finally:
            worked = _finish(worker, job)
    record.add(asked, worked, asked.window)


def _start(worker: Worker, job: Job, seconds: float) -> None:
    request = ("train",) if job.model is None else ("work", job)
    worker.send(*request, time.monotonic() + seconds, within=seconds + _PATIENCE)


def _finish(worker: Worker, job: Job) -> Worked:
    if job.model is not None:
        return worker.receive()
    began, ends, losses = worker.receive()
    return Worked(began, [(end, 1) for end in ends], losses=losses)
