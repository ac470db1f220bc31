"""Transformer inference on the CPU's matrix units and the GPU's Tensor Cores."""

from importlib import import_module
from typing import TYPE_CHECKING

from crosslane.errors import CrosslaneError, DeadlineError, OverloadError

__all__ = [
    "Chunks",
    "CrosslaneError",
    "DeadlineError",
    "Generation",
    "Model",
    "OverloadError",
    "Ranking",
    "Status",
    "Usage",
    "__version__",
    "configure",
    "load",
    "offline",
    "trace",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from crosslane.engine import (
        Chunks,
        Generation,
        Model,
        Ranking,
        Status,
        Usage,
        configure,
        load,
        trace,
    )
    from crosslane.preemption.guest import offline
else:
    # The engine brings NumPy and the tokenizers, which `crosslane --help` should not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'crosslane' has no attribute {name!r}")
        home = "preemption.guest" if name == "offline" else "engine"
        globals()[name] = value = getattr(import_module(f"crosslane.{home}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
