"""crosslane, as a user gets it, and with each other way of running a GPU query."""

from unittest.mock import patch

import crosslane
from benchmarks.contestants import Call, Setting
from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind
from crosslane.engine.calls import run_batch
from crosslane.program import Batch, _rows

RESIDENT_SHARE = 0.35  # 48 of an H100's SMs


class Crosslane:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._model = crosslane.load(checkpoint.folder, device, precision)
        self._tokenizer = checkpoint.tokenizer()

    def settings(self, kind: Kind) -> list[Setting]:
        if kind is Kind.IDS:
            return [Setting("host ids to host vectors", self._from_ids)]
        return [Setting.from_text("defaults", self._model.embed)]

    def _from_ids(self, texts: list[str]) -> Call:
        batch = Batch.of([encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)])
        deployment = self._model._deployment  # the public surface takes only text

        def call():
            (vectors,) = run_batch(deployment, batch)
            _rows.deliver(vectors, vectors, 0, True)
            return vectors

        return call


class OpByOp(Crosslane):
    """With no persistent kernel, as on a GPU before Hopper."""

    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        from crosslane.backends.cuda.persistent.phases import UnsuitedError

        with patch("crosslane.backends.cuda.backend.Persistent.of", side_effect=UnsuitedError):
            super().__init__(checkpoint, device, precision)


class Resident(Crosslane):
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        crosslane.configure(reserve=RESIDENT_SHARE, resident=True)
        super().__init__(checkpoint, device, precision)
