"""`crosslane embed`, from a text file to an .npy, beside `Model.embed` on the same texts.

The command's steady time is that of its whole process, less that of one on a single line. So
hashing the input and the last sync count, and starting Python and loading the model do not.
"""

import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

import crosslane
from benchmarks import BenchmarkError, commands
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.prose import Prose
from benchmarks.races import check, recording
from benchmarks.report import Report
from benchmarks.results import COSINE_FLOORS, Figure, Key, Rule, Target, Unit
from benchmarks.worker import Worker
from benchmarks.workloads import CHECKED_TEXTS, MEAN_LENGTH, mixed_lengths

_GPU_TOKENS_PER_SECOND = 8e6  # the target, with small
_SECONDS = 5  # for each side and round, and each of --seconds. It is longer than between saves.
# The file repeats these many. Equal texts in one batch are run once, so they lie far apart.
_GPU_TEXTS, _CPU_TEXTS = 2**15, 2**8


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], found: Mapping[str, Checkpoint]) -> None:
        if "file" not in chosen:
            return
        work = f"file, {'gpu' if self.has_gpu else 'cpu'}"
        for model, checkpoint in found.items():
            steady, summary, listed = (Figure(unit=Unit.SECONDS_PER_TOKEN) for _ in range(3))
            worker = Worker(self.launcher, "file-list", f"{__name__}:Runner")
            with recording(steady), closing(worker), tempfile.TemporaryDirectory() as folder:
                self._race(checkpoint, worker, Path(folder), steady, summary, listed)
            summary.problem = listed.problem = steady.problem
            figures = {
                (ours := Key(work, model, "crosslane embed")): steady,
                Key(work, model, "the same, by its summary"): summary,
                Key(work, model, "Model.embed"): listed,
            }
            target = Target(ours, Rule.CEILING, 1 / _GPU_TOKENS_PER_SECOND, unit=steady.unit)
            self.report.add(figures, [target] if self.has_gpu and model == "small" else [])

    def _race(
        self,
        checkpoint: Checkpoint,
        worker: Worker,
        folder: Path,
        steady: Figure,
        summary: Figure,
        listed: Figure,
    ) -> None:
        lengths = mixed_lengths(_GPU_TEXTS if self.has_gpu else _CPU_TEXTS, seed=0)
        texts = Prose(checkpoint.tokenizer(), "file").write(lengths)
        device, expected = worker.call("load", checkpoint.folder, texts)
        if self.has_gpu and device == "cpu":
            raise BenchmarkError("auto found no GPU that it can use; see `crosslane devices`")
        copies = max(round(_SECONDS * self.options.seconds / worker.call("time", 1)), 1)
        tokens = copies * len(texts) * MEAN_LENGTH
        (folder / "one.txt").write_text(texts[0], encoding="utf-8")
        with (folder / "all.txt").open("wb") as file:
            file.writelines([("\n".join(texts) + "\n").encode()] * copies)

        def embed(name: str) -> commands.Embedded:
            (output := folder / f"{name}.npy").unlink(missing_ok=True)
            arguments = [checkpoint.folder, folder / f"{name}.txt", "-o", output]
            return commands.embed(self.launcher, f"file-{name}", arguments)

        for _ in range(self.options.rounds):
            start, whole = embed("one"), embed("all")
            # A slow start of the short one must not pass for speed.
            steady.rounds.append(max(whole.wall - start.wall, whole.seconds) / tokens)
            summary.rounds.append(whole.seconds / tokens)
            listed.rounds.append(worker.call("time", copies) / tokens)
            vectors = np.load(folder / "all.npy", mmap_mode="r")
            check_every_row(vectors, expected, copies)
        for figure in (steady, summary, listed):
            figure.cost = median(figure.rounds)
        steady.setting = f"{len(vectors):,} lines in {whole.wall:.2f} s in all, on {whole.devices}"
        reference = commands.reference(self.launcher, checkpoint, texts[-CHECKED_TEXTS:])
        check(steady, vectors[-CHECKED_TEXTS:], reference, "bf16")


class Runner:
    """The worker's end."""

    def load(self, folder: Path, texts: list[str]) -> tuple[str, NDArray[np.float32]]:
        self._model, self._texts = crosslane.load(folder), texts
        return self._model.device, self._model.embed(texts)

    def time(self, copies: int) -> float:
        texts, start = self._texts * copies, time.perf_counter()
        self._model.embed(texts)
        return time.perf_counter() - start


def check_every_row(
    vectors: NDArray[np.float32], expected: NDArray[np.float32], copies: int
) -> None:
    if len(vectors) != copies * len(expected):
        raise BenchmarkError(f"wrote {len(vectors)} vectors for {copies * len(expected)} lines")
    floor = COSINE_FLOORS["bf16"]
    for copy in np.split(vectors, copies):
        if not np.einsum("ij,ij->i", copy, expected).min() >= floor:
            raise BenchmarkError(f"wrong vectors: a cosine with Model.embed's is below {floor}")
