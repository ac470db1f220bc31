"""crosslane, as a user gets it: with no setting chosen for it."""

import crosslane
from benchmarks.contestants import Call, Setting
from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind
from crosslane.engine.calls import run_batch
from crosslane.program import Batch, _rows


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
