"""From a hub name or a folder to settings, weights and a tokenizer.

A checkpoint is only ever data: nothing here unpickles a file or runs a checkpoint's code.
"""

from crosslane.checkpoints.checkpoint import Checkpoint, open_checkpoint
from crosslane.checkpoints.dialect import Dialect
from crosslane.checkpoints.modules import Dense, Modules
from crosslane.checkpoints.preprocessing import Preprocessing
from crosslane.checkpoints.settings import Settings
from crosslane.checkpoints.tokenizer import Template, Tokenization
from crosslane.checkpoints.weights import Weights

__all__ = [
    "Checkpoint",
    "Dense",
    "Dialect",
    "Modules",
    "Preprocessing",
    "Settings",
    "Template",
    "Tokenization",
    "Weights",
    "open_checkpoint",
]
