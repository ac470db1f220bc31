"""Runs the pipeline suites. A model's suites share one worker, and so its loads."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import BenchmarkError
from benchmarks.models import Checkpoint, find_cross_encoder
from benchmarks.options import Options
from benchmarks.pipeline import Outcome
from benchmarks.pipeline.targets import targets
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.results import Figure, Key
from benchmarks.suites import PIPELINE_SUITES, PREFILTER_SUITES
from benchmarks.worker import Worker

_MODULES = {
    "pipeline-router": "router",
    "pipeline-bulk": "bulk",
    "pipeline-async": "callers",
    "pipeline-overhead": "overhead",
    "pipeline-contended": "contended",
    "prefilter-speed": "prefilter_speed",
    "prefilter-quality": "prefilter_quality",
}


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], checkpoints: Mapping[str, Checkpoint]) -> None:
        if suites := [suite for suite in chosen if suite in PIPELINE_SUITES]:
            for model, checkpoint in checkpoints.items():
                with self._worker(model, uncalibrated="pipeline-router" in suites) as worker:
                    for suite in suites:
                        self._run(worker, suite, model, checkpoint)
        if {*chosen} & {*PREFILTER_SUITES}:
            with self._worker("prefilter") as worker:
                if "prefilter-speed" in chosen:
                    for name in self.options.rerankers:
                        self._run(worker, "prefilter-speed", name, checkpoints["small"], name)
                if "prefilter-quality" in chosen:
                    self._run(worker, "prefilter-quality", "small", checkpoints["small"])

    def _run(
        self, worker: Worker, suite: str, model: str, checkpoint: Checkpoint, *arguments: str
    ) -> None:
        needs_gpu = self.options.accelerator == "cuda" and suite != "prefilter-quality"
        try:
            if needs_gpu and not self.has_gpu:
                raise BenchmarkError(
                    "nvidia-smi finds no GPU; --accelerator reference is a dry run"
                )
            if suite == "prefilter-quality":  # here, since a worker may not download
                options = self.options
                may_download = not (options.minilm or options.tokenizer)
                arguments = (str(options.cross_encoder or find_cross_encoder(may_download)),)
            outcome = worker.call("run", _MODULES[suite], self.options, checkpoint, *arguments)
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
