"""Measures the roofline, and then each kernel against it."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import BenchmarkError, explain
from benchmarks.kernels.records import (
    COPY,
    LEAST_FUSION,
    LEAST_SHARE,
    MULTIPLY,
    OURS,
    TWO_KERNELS,
    Roofline,
    Work,
)
from benchmarks.processes import Launcher
from benchmarks.races import recording
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.worker import Worker

_RUNNER = "benchmarks.kernels.clock:Clock"
_ROUNDS = 5
_SECONDS = {"cuda": 0.1, "cpu": 0.3}  # of timing for each row
# With these, glibc reuses a result's memory. Otherwise a CPU's rows would time page faults.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


class _Bench:
    """A worker, which is replaced once a row has crashed it, hung it or broken its GPU."""

    def __init__(self, launcher: Launcher, device: str, small: bool) -> None:
        self._launcher = replace(launcher, variables={**_MALLOC, **launcher.variables})
        self._device, self._small, self._started = device, small, 0
        self._worker: Worker | None = None

    def start(self) -> tuple[str, list[Work]]:
        self._started += 1
        self._worker = Worker(self._launcher, f"kernels-{self._device}-{self._started}", _RUNNER)
        return self._worker.call("open", self._device, self._small)

    def measure(self, work: Work, contestant: str) -> Figure:
        figure, seconds = Figure(), 0.001 if self._small else _SECONDS[self._device]
        with recording(figure):
            if self._worker.is_closed:
                self.start()
            figure.rounds = self._worker.call("measure", work, contestant, _ROUNDS, seconds)
            figure.cost = median(figure.rounds)
        if figure.problem:
            try:
                self._worker.call("ping")
            except BenchmarkError:
                self.close()
        return figure

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def run(
    launcher: Launcher, report: Report, device: str, plot: Path, small: bool = False, only: str = ""
) -> None:
    """`device` is cpu or cuda. `only` is a part of the names of the work to run."""
    suite, failure = f"kernels-{device}", Figure()
    with recording(failure), closing(_Bench(launcher, device, small)) as bench:
        hardware, works = bench.start()
        report.note(f"{suite}: {hardware}")
        best, roofline, shares = {}, None, {}
        for work in works:
            if roofline and only not in work.name:
                continue
            figures = {name: bench.measure(work, name) for name in work.contestants}
            costs = {name: figure.cost for name, figure in figures.items() if figure.cost}
            for name, cost in costs.items():
                rate = f"{work.flops / cost / 1e12:.3g} TFLOP/s"
                figures[name].setting = (
                    rate if work.flops else f"{work.bytes / cost / 1e9:,.0f} GB/s"
                )
                if roofline:
                    shares[work, name] = share = roofline.least_seconds(work) / cost
                    figures[name].setting += f", {share:.1%} of the roofline"
            keyed = {Key(f"{suite}, {work.name}", work.shape, n): f for n, f in figures.items()}
            targets = _targets([*keyed])
            if device == "cuda" and OURS in figures and not work.flops:
                key = next(iter(keyed))._replace(contestant=f"{OURS}, share of {COPY}")
                keyed[key] = Figure(shares.get((work, OURS)), Unit.SHARE)
                targets.append(Target(key, Rule.FLOOR, LEAST_SHARE, unit=Unit.SHARE))
            report.add(keyed, targets)
            if not roofline:
                if not costs:
                    raise BenchmarkError(f"there is no roofline without the {work.name}")
                best[work.name] = (work.flops or work.bytes) / min(costs.values())
                roofline = Roofline(best[COPY], best[MULTIPLY]) if len(best) == 2 else None
        if not shares:
            raise BenchmarkError(f"no kernel whose work is named like {only!r} gave a figure")
        try:
            from benchmarks.kernels.plot import draw

            draw(plot, hardware + ", small sizes" * small, roofline, shares)
        except (ImportError, OSError, ValueError) as error:
            raise BenchmarkError(f"the plot was not written: {explain(error)}") from error
        report.note(f"the plot is {plot}")
    if failure.problem:
        report.add({Key(suite, device, OURS): failure}, [])


def _targets(keys: list[Key]) -> list[Target]:
    rivals = tuple(key for key in keys if key.contestant.endswith(TWO_KERNELS))
    ours = keys[0]._replace(contestant=OURS)
    return [Target(ours, Rule.SPEEDUP, LEAST_FUSION, rivals)] if rivals else []
