"""A GGUF file, made to look like a Transformers checkpoint so that one definition runs both."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from crosslane.checkpoints.checkpoint import Checkpoint
from crosslane.checkpoints.dialect import Dialect
from crosslane.checkpoints.folder import Folder
from crosslane.checkpoints.gguf.file import File
from crosslane.checkpoints.gguf.layouts import Layout, read_layout
from crosslane.checkpoints.gguf.vocabulary import Vocabulary
from crosslane.checkpoints.gguf.weights import GgufWeights, note_dequantized
from crosslane.checkpoints.tokenizer import Tokenization
from crosslane.checkpoints.weights import Weights


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    file: File
    layout: Layout

    def read_weights(self) -> Weights:
        return GgufWeights(self.file, self.layout)

    def read_tokenizer(self) -> Tokenization:
        return self._vocabulary().tokenization(self.config.count("max_position_embeddings"))

    def read_dialect(self) -> Dialect:
        dialect = self._vocabulary().dialect(embeds=bool(self.modules.pooling))
        # Building a tokenizer leaves megabytes of small, freed strings, which glibc would keep.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        return dialect

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.file, self.config.count("vocab_size"))


def open_gguf(name: str, path: Path) -> Checkpoint:
    file = File(path)
    layout = read_layout(file)
    note_dequantized(file)
    return GgufCheckpoint(Folder(name, lambda _: None), layout.config, layout.modules, file, layout)
