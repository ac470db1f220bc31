"""Runs the generation suites, and gives each figure its target."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.contestants import Contestant
from benchmarks.generation.contestants import Setup
from benchmarks.generation.decoders import find_decoder
from benchmarks.machine import cpu_flags
from benchmarks.models import Checkpoint, random_reranker
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.races import recording
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.suites import GENERATION_SUITES
from benchmarks.worker import Worker

_OURS, _LLAMA, _TORCH, _FLOOR = "crosslane", "llama.cpp", "pytorch", "bandwidth floor"
_MOST_MEMORY = 1.3  # times the file
_REQUESTS = 10  # online ones, in each round and for each of --seconds
_MIXED_SECONDS = 20  # for each of --seconds


@dataclass(frozen=True)
class _Entry:
    name: str
    runner: str
    works: tuple[str, ...]
    settings: tuple[object, ...] = ()


def allowed(idle: float) -> float:
    """For an online request beside offline work."""
    return max(1.1 * idle, idle + 0.3e-3)


def best(figures: list[Figure]) -> Figure:
    """Of one contestant's settings."""
    measured = [figure for figure in figures if figure.problem is None]
    chosen = min(measured, key=lambda figure: figure.cost) if measured else figures[0]
    trials = {each.setting or str(at): each.problem or each.cost for at, each in enumerate(figures)}
    return replace(chosen, trials=trials) if figures[1:] else chosen


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], found: Mapping[str, Checkpoint]) -> None:
        if not {*chosen} & {*GENERATION_SUITES}:
            return
        from crosslane.backends.cpu.topology import default_threads

        options = self.options
        threads = options.threads or default_threads()
        for name in options.decoders:
            self.report.note(f"preparing {name}, for {threads} threads")
            decoder, model = find_decoder(name, options.cache), Path(name).name
            setup = Setup(decoder, options.decoder_device, threads, options.kernels, options.tokens)
            if "generation-speed" in chosen:
                self._speed(model, setup)
            if "generation-batch" in chosen:
                self._batch(model, setup)
            if "generation-priority" in chosen:
                self._priority(model, setup)
            if "generation-mixed" in chosen:
                self._mixed(model, setup, found["small"])

    def _entries(self, setup: Setup) -> list[_Entry]:
        if setup.device != "cpu":
            floors = [_Entry(_FLOOR, "GpuFloor", ("decode",))] if "cuda" in setup.device else []
            return [_Entry(_OURS, "Ours", ("decode", "prefill")), *floors]
        every = "decode", "prefill", "memory"
        entries = [
            _Entry(_OURS, "Ours", every),
            *(_Entry(_LLAMA, "LlamaCpp", every, (flash,)) for flash in (True, False)),
            *([_Entry(_TORCH, "PyTorch", ("prefill",))] if setup.decoder.folder else []),
        ]
        admits = self.options.admits
        entered = [entry for entry in entries if admits(Contestant(entry.name, "cpu", "auto"))]
        return [*entered, _Entry(_FLOOR, "Floor", ("decode",))]

    def _speed(self, model: str, setup: Setup) -> None:
        entries, launcher = self._entries(setup), self.launcher
        if libs := self.options.llama_libs:
            # Its libraries find one another by name, so the loader must look there first too.
            paths = {"LLAMA_CPP_LIB_PATH": str(libs), "LD_LIBRARY_PATH": str(libs)}
            launcher = replace(launcher, variables={**launcher.variables, **paths})
        units = {"decode": Unit.SECONDS_PER_TOKEN, "prefill": Unit.SECONDS_PER_TOKEN}
        units["memory"] = Unit.BYTES
        table = {each: {work: Figure(unit=units[work]) for work in each.works} for each in entries}
        with ExitStack() as stack:
            workers = {}
            for at, entry in enumerate(entries):
                runner = f"benchmarks.generation.contestants:{entry.runner}"
                worker = Worker(launcher, f"generation-{model}-{at}-{entry.runner}", runner)
                stack.enter_context(closing(worker))
                opened = Figure()
                with recording(opened):
                    if entry.name == _LLAMA and self.options.avx2 and not libs:
                        raise BenchmarkError("its build fixes its instructions; give --llama-libs")
                    opened.setting = worker.call("open", setup, *entry.settings)
                    workers[entry] = worker
                for figure in table[entry].values():
                    figure.setting, figure.problem = opened.setting, opened.problem
            for work, tokens in (
                ("decode", setup.tokens),
                ("prefill", setup.prefill),
                ("memory", 1),
            ):
                for _ in range(self.options.rounds if work != "memory" else 1):
                    for entry in (entry for entry in workers if work in entry.works):
                        with recording(figure := table[entry][work]):
                            _note(figure, workers[entry].call(work) / tokens)

        for work in units:
            sides: dict[Key, list[Figure]] = {}
            for entry in (entry for entry in entries if work in entry.works):
                key = Key(f"generation, {work}", model, entry.name)
                sides.setdefault(key, []).append(table[entry][work])
            figures = {key: best(settings) for key, settings in sides.items()}
            if figures and work == "memory":
                figures[key._replace(contestant="the file")] = Figure(
                    setup.decoder.size, Unit.BYTES
                )
            if figures:
                self.report.add(figures, self._targets(work, model, setup))

    def _targets(self, work: str, model: str, setup: Setup) -> list[Target]:
        ours = Key(f"generation, {work}", model, _OURS)
        if setup.device != "cpu":
            return self._gpu_targets(ours) if work == "decode" and "cuda" in setup.device else []
        goals = {"decode": (1.0, _LLAMA), "prefill": (1.1, _LLAMA)}
        if setup.decoder.folder:  # these were set for matrix units
            has_amx = self.options.targets == "amx" or "amx_bf16" in cpu_flags()
            goals = {"decode": (0.7, _FLOOR), "prefill": (2.0, _TORCH)} if has_amx else {}
        goals["memory"] = _MOST_MEMORY, "the file"
        if work not in goals:
            return []
        bound, rival = goals[work]
        rule = Rule.GROWTH if work == "memory" else Rule.SPEEDUP
        return [Target(ours, rule, bound, (ours._replace(contestant=rival),))]

    def _gpu_targets(self, ours: Key) -> list[Target]:
        if ours.model == "1b-bf16":
            return [Target(ours, Rule.SPEEDUP, 0.7, (ours._replace(contestant=_FLOOR),))]
        dense = ours._replace(model="1b-bf16")
        has_rival = ours.model == "1b-q4_0" and dense in self.report.figures
        return [Target(ours, Rule.SPEEDUP, 1.0, (dense,))] if has_rival else []

    def _batch(self, model: str, setup: Setup) -> None:
        counts = 1, self.options.sequences
        keys = [Key("generation, batch", model, f"{count} at once") for count in counts]
        figures = [Figure(unit=Unit.SECONDS_PER_TOKEN) for _ in counts]
        with self._loads("batch", model, setup, figures) as loads:
            for _ in range(self.options.rounds):
                for count, figure in zip(counts, figures, strict=True):
                    _note(figure, loads.call("together", count))
        targets = (
            [Target(keys[1], Rule.SPEEDUP, 25.0, (keys[0],))] if "cuda" in setup.device else []
        )
        self.report.add(dict(zip(keys, figures, strict=True)), targets)

    def _priority(self, model: str, setup: Setup) -> None:
        first, later = ([Figure(), Figure()] for _ in range(2))
        offline = [Figure(unit=Unit.SECONDS_PER_TOKEN) for _ in range(2)]
        requests, shares = max(round(_REQUESTS * self.options.seconds), 1), []
        with self._loads("priority", model, setup, [*first, *later, *offline]) as loads:
            for _ in range(self.options.rounds):
                for busy in (False, True):
                    times = loads.call("latencies", requests, busy)
                    _note(first[busy], times[0])
                    _note(later[busy], times[1])
                    cost, share = loads.call("offline", busy)
                    _note(offline[busy], cost)
                shares.append(share)
            offline[1].setting = f"online work ran {median(shares):.0%} of the time"
        for work, (idle, busy) in (("first token", first), ("each later token", later)):
            keys = [Key(f"generation, {work}", model, side) for side in ("idle", "beside offline")]
            targets = [Target(keys[1], Rule.CEILING, allowed(idle.cost))] if idle.cost else []
            self.report.add({keys[0]: idle, keys[1]: busy}, targets)
        keys = [Key("generation, offline", model, side) for side in ("alone", "beside online")]
        target = Target(keys[1], Rule.SPEEDUP, 0.7, (keys[0],))
        self.report.add(dict(zip(keys, offline, strict=True)), [target])

    def _mixed(self, model: str, setup: Setup, embedder: Checkpoint) -> None:
        kinds, sides = ("embed", "rerank", "chat"), ("alone", "together")
        figures = {(kind, side): Figure() for kind in kinds for side in sides}
        reranker = random_reranker("small", self.options.cache, embedder)
        with self._loads("mixed", model, setup, list(figures.values())) as loads:
            seconds = _MIXED_SECONDS * self.options.seconds
            for kind, pair in loads.call(
                "mixed", embedder, reranker, setup.threads, seconds
            ).items():
                tails = [float(np.percentile(latencies, 99)) for latencies in pair]
                for side, tail, latencies in zip(sides, tails, pair, strict=True):
                    figures[kind, side].cost = tail
                    figures[kind, side].setting = (
                        f"{tail / tails[0]:.2f}x alone; median {np.median(latencies) * 1e3:.1f} ms "
                        f"of {len(latencies)}"
                    )
        work = "generation, mixed p99"
        self.report.add({Key(work, model, " ".join(key)): figures[key] for key in figures}, [])

    @contextmanager
    def _loads(
        self, suite: str, model: str, setup: Setup, figures: list[Figure]
    ) -> Iterator[Worker]:
        """A failure is each of the figures' problem."""
        name, outcome = f"generation-{model}-{suite}", Figure()
        with closing(Worker(self.launcher, name, "benchmarks.generation.loads:Loads")) as worker:
            try:
                worker.call("open", setup, self.options.sequences)
            except BenchmarkError as error:
                worker.close(error)  # which each later call repeats
            with recording(outcome):
                yield worker
        for figure in figures:
            figure.problem = outcome.problem


def _note(figure: Figure, cost: float) -> None:
    figure.rounds.append(cost)
    figure.cost = median(figure.rounds)
