"""Runs the pipeline suites. A model's suites share one worker, and so its loads."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import BenchmarkError
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.pipeline import Outcome
from benchmarks.pipeline.targets import targets
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.results import Figure, Key
from benchmarks.worker import Worker

_MODULES = {
    "pipeline-router": "router",
    "pipeline-bulk": "bulk",
    "pipeline-async": "callers",
    "pipeline-overhead": "overhead",
    "pipeline-contended": "contended",
}


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], checkpoints: Mapping[str, Checkpoint]) -> None:
        if suites := [suite for suite in chosen if suite in _MODULES]:
            for model, checkpoint in checkpoints.items():
                with self._worker(model, "pipeline-router" in suites) as worker:
                    for suite in suites:
                        measure = partial(self._on_gpu, worker, _MODULES[suite], checkpoint)
                        self._record(suite, model, measure)

    def _on_gpu(self, worker: Worker, module: str, checkpoint: Checkpoint) -> Outcome:
        if self.options.accelerator == "cuda" and not self.has_gpu:
            raise BenchmarkError("nvidia-smi finds no GPU; --accelerator reference is a dry run")
        return worker.call("run", module, self.options, checkpoint)

    def _record(self, suite: str, model: str, measure: Callable[[], Outcome]) -> None:
        try:
            outcome = measure()
        except BenchmarkError as error:
            outcome = Outcome({"crosslane": Figure(problem=str(error))})
        figures = {Key(suite, model, name): figure for name, figure in outcome.figures.items()}
        self.report.add(figures, targets(suite, model), outcome.table)

    @contextmanager
    def _worker(self, name: str, uncalibrated: bool = False) -> Iterator[Worker]:
        launcher = self.launcher
        with ExitStack() as stack:
            if uncalibrated:
                cache = stack.enter_context(_cache_without_profiles())
                variables = {**launcher.variables, "XDG_CACHE_HOME": cache}
                launcher = replace(launcher, variables=variables)
            worker = Worker(launcher, f"pipeline-{name}", "benchmarks.pipeline.rig:Runner")
            yield stack.enter_context(closing(worker))


@contextmanager
def _cache_without_profiles() -> Iterator[str]:
    """It shares the user's choices of kernels, which take far longer to make."""
    kernels = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "crosslane/kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as cache:
        Path(cache, "crosslane").mkdir()
        Path(cache, "crosslane/kernels").symlink_to(kernels.resolve())
        yield cache
