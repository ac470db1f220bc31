"""Runs models on the back ends: from texts to batches, and from a lane's rows to answers."""

from crosslane.engine.arguments import LongText
from crosslane.engine.chunking import DEFAULT_OVERLAP
from crosslane.engine.model import Model, load
from crosslane.engine.results import Chunks, Usage

__all__ = ["DEFAULT_OVERLAP", "Chunks", "LongText", "Model", "Usage", "load"]
