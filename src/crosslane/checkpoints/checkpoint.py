"""The parts of a checkpoint, brought together."""

import os
from dataclasses import dataclass

from crosslane.checkpoints.dialect import Dialect, read_dialect
from crosslane.checkpoints.folder import Folder, find_gguf, open_folder
from crosslane.checkpoints.modules import Modules, read_modules
from crosslane.checkpoints.preprocessing import Preprocessing, read_preprocessing
from crosslane.checkpoints.settings import Settings
from crosslane.checkpoints.tokenizer import Tokenization, read_tokenizer
from crosslane.checkpoints.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """The large files are fetched on request, so that an unsupported model is refused early."""

    folder: Folder  # the transformer's, which may be a subfolder
    config: Settings
    modules: Modules

    def read_weights(self) -> Weights:
        return Weights(self.folder)

    def read_tokenizer(self) -> Tokenization:
        return read_tokenizer(self.folder, self.config, self.modules.transformer)

    def read_dialect(self) -> Dialect:
        return read_dialect(self.folder, self.config)

    def read_preprocessing(self, usual: str, channels: int) -> Preprocessing:
        file = Settings.read(self.folder.require("preprocessor_config.json"))
        return read_preprocessing(file, usual, channels)


def open_checkpoint(name_or_path: str | os.PathLike[str], revision: str | None) -> Checkpoint:
    if path := find_gguf(name_or_path, revision):
        from crosslane.checkpoints.gguf import open_gguf  # its package would slow every start

        return open_gguf(os.fspath(name_or_path), path)
    folder, modules = read_modules(open_folder(name_or_path, revision))
    return Checkpoint(folder, Settings.read(folder.require("config.json")), modules)
