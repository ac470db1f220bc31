"""`Model.embed` on a batch's texts, in a process of its own. It writes the input files too."""

import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.pipeline.rig import Rig, spread
from benchmarks.serving.batch import corpus
from benchmarks.serving.batch.corpus import Input
from benchmarks.serving.samples import Vectors
from crosslane import Usage

_LINES = 50_000  # for each of --seconds
_FEWEST, _MOST = 20, 250_000  # the server takes a file of 1 GiB


class Embedded(NamedTuple):
    given: Input
    seconds: float
    tokens: int
    width: int
    vectors: Vectors  # of a few


class Peer:
    """Each public method is one request."""

    def open(self, options: Options, checkpoint: Checkpoint, folder: Path) -> None:
        """This runs while the server loads, and so leaves the GPU alone."""
        self._rig = Rig(options, checkpoint)
        lines = min(max(round(_LINES * options.seconds), _FEWEST), _MOST)
        self._texts = corpus.compose(checkpoint.tokenizer(), lines)
        self._tenth, self._whole = (
            corpus.write(folder / f"{count}.jsonl", self._texts[:count])
            for count in (lines // 10, lines)
        )
        if options.accelerator == "cuda":
            import_module("crosslane.backends.cuda.backend")

    def tenth(self) -> Embedded:
        """It comes first, and so warms the model up."""
        return self._embed(self._tenth)

    def whole(self) -> Embedded:
        return self._embed(self._whole)

    def _embed(self, given: Input) -> Embedded:
        model, texts, usage = self._rig.gpu_only, self._texts[: given.lines], Usage()
        start = time.perf_counter()
        rows = model.embed(texts, usage=usage)
        seconds = time.perf_counter() - start
        vectors = {texts[index]: rows[index] for index in spread(len(texts))}
        return Embedded(given, seconds, usage.tokens, rows.shape[1], vectors)
