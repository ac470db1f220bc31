"""crosslane, as a user gets it: with no setting chosen for it."""

from functools import partial

import numpy as np

import crosslane
from benchmarks.contestants import Call, Setting
from benchmarks.models import Checkpoint
from benchmarks.vision.inputs import Decoded
from benchmarks.workloads import Kind
from crosslane.engine.calls import run_batch
from crosslane.program import _rows


class Crosslane:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._model = crosslane.load(checkpoint.folder, device, precision)

    def settings(self, kind: Kind) -> list[Setting]:
        return [Setting("defaults", self._bind)]

    def _bind(self, images: list[bytes]) -> Call:
        if not isinstance(images[0], Decoded):
            return partial(self._model.embed, images, normalize=True)
        batch = self._model._interface.pack(images)  # the public surface takes no pixels

        def call():
            vectors = np.concatenate(run_batch(self._model._deployment, batch))
            _rows.deliver(vectors, vectors, 0, True)
            return vectors

        return call
