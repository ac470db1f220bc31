"""Runs the chosen suites."""

import signal
import sys

from benchmarks import BenchmarkError, avx2, commands, machine, suites
from benchmarks.contestants import Contestant
from benchmarks.file_rate import Series as FileSeries
from benchmarks.generation.series import Series as GenerationSeries
from benchmarks.models import find_checkpoints
from benchmarks.options import Options, parse
from benchmarks.pipeline.series import Series
from benchmarks.preemption.series import Series as PreemptionSeries
from benchmarks.processes import Launcher
from benchmarks.races import Race, Track
from benchmarks.ray_rate import Series as RaySeries
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Target
from benchmarks.serving.series import Series as ServingSeries
from benchmarks.tokenizing import Series as TokenizingSeries
from benchmarks.vision.series import Series as VisionSeries

_SERIES = (
    Series,
    PreemptionSeries,
    ServingSeries,
    FileSeries,
    RaySeries,
    TokenizingSeries,
    GenerationSeries,
    VisionSeries,
)


class Benchmark:
    def __init__(self, options: Options) -> None:
        self._options = options
        context = machine.describe()
        self._has_gpu = context["gpu"] != "none"
        has_amx = "amx_bf16" in machine.cpu_flags() and not options.avx2
        self._amx = options.targets == "amx" if options.targets else has_amx
        variables = avx2.environment(options.cache) if options.avx2 else {}
        logs = options.logs or options.cache / "logs"
        self._launcher = Launcher(logs, options.timeout, variables)
        self._checkpoints = find_checkpoints(
            options.models, options.cache, options.minilm, options.tokenizer
        )
        context |= {name: checkpoint.origin for name, checkpoint in self._checkpoints.items()}
        context["cpu targets"] = "AMX" if self._amx else "AVX2"
        if options.avx2:
            context["cpu targets"] += ", with both sides held to AVX2"
        elif not has_amx or not self._amx:
            context["cpu targets"] += ", with both sides free to use what this CPU has"
        if options.accelerator != "cuda":
            context["dry run"] = "NumPy stands in for the engine's GPU; its figures mean nothing"
        context["command"] = " ".join(["python -m benchmarks", *sys.argv[1:]])
        context["logs"] = str(logs)
        self._report = Report(context, options.json)

    def run(self) -> bool:
        """Return whether every figure was measured, and right."""
        chosen = self._options.suites
        if "small" not in self._checkpoints:
            small_only = [suite for suite in chosen if suite in suites.SMALL_ONLY]
            chosen = [suite for suite in chosen if suite not in small_only]
            if small_only:
                self._report.note(f"left out, as they use only small: {', '.join(small_only)}")
        self._races(chosen)
        for suite in chosen:
            if suite == "scaling":
                self._scaling()
            elif suite in suites.STARTUP_SUITES:
                self._startup(suite)
        for kind in _SERIES:
            series = kind(self._options, self._launcher, self._report, self._has_gpu)
            series.run(chosen, self._checkpoints)
        figures = self._report.figures.values()
        if not figures:
            raise BenchmarkError("nothing ran; check --only and --models against these suites")
        self._report.finish()
        return all(figure.problem is None for figure in figures)

    def _races(self, chosen: list[str]) -> None:
        races: list[tuple[Race, tuple[Target, ...]]] = []
        for suite in chosen:
            for model, checkpoint in self._checkpoints.items():
                for event in suites.events(suite, model, self._amx):
                    if entered := self._enter(event.work, model, event.contestants, event.targets):
                        workload = event.workload(checkpoint.tokenizer())
                        races.append((Race(event.work, model, workload, entered), event.targets))
        if not races:
            return
        self._report.note("exporting, loading and compiling")
        with Track(self._launcher, self._checkpoints) as track:
            track.load([race for race, _ in races])
            self._report.note("timing")
            for race, targets in races:
                figures = track.run(race, self._options.seconds, self._options.rounds)
                self._report.add(figures, targets)

    def _startup(self, suite: str) -> None:
        contestants, target = suites.startup(suite)
        if entered := self._enter(suite, "small", contestants, (target,)):
            rounds = self._options.rounds
            figures = commands.startup(self._launcher, self._checkpoints["small"], entered, rounds)
            keys = [Key(suite, "small", contestant.name) for contestant in entered]
            self._report.add(dict(zip(keys, figures, strict=True)), [target])

    def _scaling(self) -> None:
        if self._options.admits(Contestant("crosslane", "cpu", "auto")):
            lines = self._options.lines
            runs = commands.scaling(self._launcher, self._checkpoints["small"], [lines, 10 * lines])
            for target, short, long in zip(suites.scaling(lines), *runs, strict=True):
                self._report.add({target.rivals[0]: short, target.ours: long}, [target])

    def _enter(
        self,
        work: str,
        model: str,
        contestants: tuple[Contestant, ...],
        targets: tuple[Target, ...],
    ) -> tuple[Contestant, ...]:
        """The contestants that will run. Where their device is missing, report that instead."""
        entered = tuple(filter(self._options.admits, contestants))
        if entered and entered[0].device == "cuda" and not self._has_gpu:
            absent = Figure(problem="nvidia-smi finds no GPU")
            self._report.add({Key(work, model, each.name): absent for each in entered}, targets)
            return ()
        return entered


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    try:
        return 0 if Benchmark(parse()).run() else 1
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
