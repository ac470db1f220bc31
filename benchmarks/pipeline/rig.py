"""What a model's suites share inside their worker: its loads, its queries, and the check."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module

import numpy as np

import crosslane
from benchmarks import BenchmarkError
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.pipeline import Outcome
from benchmarks.prose import Prose
from benchmarks.results import Figure, verify
from benchmarks.workloads import CHECKED_TEXTS, QUERY_LENGTH
from crosslane import Model
from crosslane.engine.calls import run_batch
from crosslane.program import Batch, Floats

_QUERIES = 2**15


class Rig:
    """Each model is loaded when a suite first asks for it."""

    def __init__(self, options: Options, checkpoint: Checkpoint) -> None:
        self.options, self.checkpoint = options, checkpoint
        self.every_device = "auto" if options.accelerator == "cuda" else "cpu,reference"

    @cached_property
    def routed(self) -> Model:
        return require_gpu(crosslane.load(self.checkpoint.folder, self.every_device))

    @cached_property
    def gpu_only(self) -> Model:
        return crosslane.load(self.checkpoint.folder, self.options.accelerator)

    @cached_property
    def cpu_only(self) -> Model:
        return crosslane.load(self.checkpoint.folder, "cpu")

    @cached_property
    def cpu_int8(self) -> Model:
        return crosslane.load(self.checkpoint.folder, "cpu", "int8")

    @cached_property
    def exact(self) -> Model:
        return crosslane.load(self.checkpoint.folder, "cpu", "fp32")

    @cached_property
    def queries(self) -> list[str]:
        """Distinct even to a tokenizer that drops case."""
        texts = Prose(self.checkpoint.tokenizer(), "pipeline").write([QUERY_LENGTH] * _QUERIES)
        return list({text.lower(): text for text in texts}.values())

    def check_texts(
        self, figure: Figure, answers: Mapping[str, Floats], precision: str = "bf16"
    ) -> None:
        """`answers` has what `embed` returned for each text."""
        _check(figure, np.vstack([*answers.values()]), self.exact.embed([*answers]), precision)

    def check_rows(self, figure: Figure, batch: Batch, rows: Sequence[Floats]) -> None:
        """`rows` is what `run_batch` returned."""
        picked = spread(batch.sequence_count)
        sample = Batch.joined([batch.slice(index, index + 1) for index in picked])
        expected = np.concatenate(run_batch(self.exact._deployment, sample))
        _check(figure, _unit(np.concatenate(rows)[picked]), _unit(expected))


class Runner:
    """The worker's end."""

    _rig: Rig | None = None

    def run(
        self, module: str, options: Options, checkpoint: Checkpoint, *arguments: str
    ) -> Outcome:
        self._rig = self._rig or Rig(options, checkpoint)
        gc.collect()  # of the suite before
        return import_module(f"{__package__}.{module}").measure(self._rig, *arguments)


def require_gpu(model: Model) -> Model:
    if model.device == "cpu":
        raise BenchmarkError("auto found no GPU that it can use; see `crosslane devices`")
    return model


def spread(count: int) -> list[int]:
    """The indices to check, from the first to the last."""
    return np.linspace(0, count - 1, min(count, CHECKED_TEXTS)).astype(int).tolist()


@contextmanager
def counting_routes(model: Model, routes: Counter[str]) -> Iterator[None]:
    """Add the batches that each plan runs inside the block."""
    before = Counter(model.status().batches)
    yield
    routes += Counter(model.status().batches) - before


def show_routes(routes: Counter[str]) -> str:
    return ", ".join(f"{count:,} on {plan}" for plan, count in routes.most_common())


def _check(figure: Figure, vectors: Floats, expected: Floats, precision: str = "bf16") -> None:
    """A figure that is checked many times keeps its lowest cosine and its first problem."""
    cosine, problem = verify(vectors, expected, precision)
    figure.cosine = min((c for c in (figure.cosine, cosine) if c is not None), default=None)
    figure.problem = figure.problem or problem


def _unit(rows: Floats) -> Floats:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
