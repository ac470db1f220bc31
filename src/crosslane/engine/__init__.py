"""Runs models on the back ends: from texts to batches, and from a lane's rows to answers."""

from crosslane.engine.model import Model, load
from crosslane.engine.results import Chunks, Usage

__all__ = ["Chunks", "Model", "Usage", "load"]
