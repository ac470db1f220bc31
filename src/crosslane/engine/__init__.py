"""Runs models on the back ends: from texts to batches, and from a lane's rows to answers."""

from crosslane.engine.arguments import LongText
from crosslane.engine.chunking import DEFAULT_OVERLAP
from crosslane.engine.generation.options import Generation
from crosslane.engine.loading import configure, load
from crosslane.engine.model import Model
from crosslane.engine.results import Chunks, Ranking, Status, Usage
from crosslane.engine.tracing import trace

__all__ = [
    "DEFAULT_OVERLAP",
    "Chunks",
    "Generation",
    "LongText",
    "Model",
    "Ranking",
    "Status",
    "Usage",
    "configure",
    "load",
    "trace",
]
