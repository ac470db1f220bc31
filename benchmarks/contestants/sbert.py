"""sentence-transformers, which sorts by length, pools and normalizes by itself."""

from functools import partial

from sentence_transformers import SentenceTransformer

from benchmarks.contestants import Setting
from benchmarks.contestants.pytorch import DTYPES
from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind


class SentenceTransformers:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._model = SentenceTransformer(str(checkpoint.folder), device=device)
        self._model.to(DTYPES[precision])

    def settings(self, kind: Kind) -> list[Setting]:
        encode = partial(self._model.encode, show_progress_bar=False)
        return [
            Setting.from_text(f"batch {batch}", partial(encode, batch_size=batch))
            for batch in ((1,) if kind is Kind.QUERY else (64, 128, 256, 512))
        ]
