"""Runs the serving suites. Those that use the GPU share one server."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import explain
from benchmarks.models import Checkpoint, cached, find_checkpoints, toy
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.results import Figure, Key
from benchmarks.serving import bulk, overhead, soak, tail
from benchmarks.serving.batch import suite as batch
from benchmarks.serving.site import SHAPES, Site

_ON_GPU = {
    "serving-overhead": overhead,
    "serving-batch": batch,
    "serving-tail": tail,
    "serving-bulk": bulk,
}
_ON_CPU = {"serving-overhead": overhead, "serving-soak": soak}


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], found: Mapping[str, Checkpoint]) -> None:
        on_gpu = [suite for suite in chosen if suite in _ON_GPU]
        if on_gpu and self.options.accelerator != "cuda":
            stand_in = toy(self.options.cache, next(iter(found.values())))
            self._run(on_gpu, "base", lengthened(stand_in), on_gpu=True)
        elif on_gpu and self.has_gpu:
            self._run(on_gpu, "base", lengthened(self._find("base")), on_gpu=True)
        else:
            absent = "nvidia-smi finds no GPU; --accelerator reference is a dry run"
            self._fail([suite for suite in on_gpu if suite not in _ON_CPU], "base", absent)
        # A server each, so that the soak's memory is its own.
        for suite in chosen:
            if suite in _ON_CPU:
                self._run([suite], "small", self._find("small"), on_gpu=False)

    def _find(self, size: str) -> Checkpoint:
        """These suites say which models they use, whatever --models does."""
        options = self.options
        return find_checkpoints([size], options.cache, options.minilm, options.tokenizer)[size]

    def _run(self, suites: list[str], model: str, checkpoint: Checkpoint, on_gpu: bool) -> None:
        site = Site(self.options, self.launcher, self.report, model, checkpoint, on_gpu)
        with closing(site):
            for index, suite in enumerate(suites):
                try:
                    if not index or not site.is_whole:
                        site.close()
                        site.start(suites[index:])
                except Exception as error:  # another try would take as long, and fail alike
                    self._fail(suites[index:], model, f"could not start: {explain(error)}")
                    return
                try:
                    (_ON_GPU | _ON_CPU)[suite].measure(site)
                except Exception as error:
                    self._fail([suite], model, explain(error))

    def _fail(self, suites: list[str], model: str, problem: str) -> None:
        for suite in suites:
            self.report.add({Key(suite, model, "crosslane"): Figure(problem=problem)}, [])


def lengthened(checkpoint: Checkpoint) -> Checkpoint:
    """The same weights, with a limit that does not cut the longest inputs."""
    longest = max(shape.length for shape in SHAPES)

    def fill(folder: Path) -> None:
        shutil.copytree(checkpoint.folder, folder, copy_function=os.link, dirs_exist_ok=True)
        config = folder / "sentence_bert_config.json"
        content = json.loads(config.read_text()) | {"max_seq_length": longest}
        config.unlink()  # or the original would change too
        config.write_text(json.dumps(content, indent=2))

    return replace(checkpoint, folder=cached(checkpoint.exports / f"up-to-{longest}", fill))
