"""The model with no server: what HTTP is compared with, and what its vectors are checked by."""

from collections import Counter
from importlib import import_module

from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.pipeline.rig import Rig, counting_routes
from benchmarks.results import Figure
from benchmarks.serving.asker import WARMING, in_turn
from benchmarks.serving.samples import Timed, Vectors, few
from crosslane import Model


class Direct:
    """Each public method is one request."""

    def open(self, options: Options, checkpoint: Checkpoint, on_gpu: bool) -> None:
        """This runs while the server loads, and so leaves the GPU alone."""
        self._rig, self._on_gpu = Rig(options, checkpoint), on_gpu
        if on_gpu and options.accelerator == "cuda" and "serving-overhead" in options.suites:
            import_module("crosslane.backends.cuda.backend")

    def load(self) -> None:
        self._model: Model = self._rig.routed if self._on_gpu else self._rig.cpu_only

    def block(self, texts: list[str], pause: float) -> Timed:
        calls = [[text] for text in texts]
        with counting_routes(self._model, routes := Counter()):
            latency, answers = in_turn(self._model.embed, calls, pause)
        vectors = {text: rows[0] for text, rows in zip(texts[WARMING:], answers, strict=True)}
        return Timed(latency, few([vectors]), lanes=routes)

    def check(self, *samples: Vectors) -> Figure:
        figure = Figure()
        for sample in samples:
            self._rig.check_texts(figure, sample)
        return figure
