"""The engines that race. A worker process imports only the one that it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Protocol, Self

from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind

Call = Callable[[], Any]  # returns the vectors, as an array or a tensor

_CLASSES = {
    "crosslane": ("ours", "Crosslane"),
    "crosslane-graph": ("ours", "OpByOp"),
    "crosslane-resident": ("ours", "Resident"),
    "onnxruntime": ("onnx_runtime", "OnnxRuntime"),
    "openvino": ("open_vino", "OpenVino"),
    "pytorch": ("pytorch", "Eager"),
    "torch.compile": ("pytorch", "Compiled"),
    "transformers": ("pytorch", "Reference"),
    "sentence-transformers": ("sbert", "SentenceTransformers"),
}


@dataclass(frozen=True)
class Setting:
    """One way to run an engine. The fastest on a workload is the one that is timed."""

    name: str
    bind: Callable[[list[str]], Call]  # does whatever the clock leaves out
    streams: bool = False  # runs batches side by side, so a short trial would underrate it

    @classmethod
    def from_text(cls, name: str, embed: Callable[[list[str]], Any], streams: bool = False) -> Self:
        return cls(name, lambda texts: partial(embed, texts), streams)


class Engine(Protocol):
    def settings(self, kind: Kind) -> list[Setting]: ...


@dataclass(frozen=True)
class Contestant:
    engine: str
    device: str
    precision: str

    @property
    def name(self) -> str:
        engine = "crosslane-sycl" if self.device == "sycl" else self.engine  # it races our cpu
        return f"{engine}-{self.precision}"

    @property
    def compiles_on_first_use(self) -> bool:
        return self.device != "cpu" and self.engine.startswith(("crosslane", "torch.compile"))

    def load(self, checkpoint: Checkpoint) -> Engine:
        module, name = _CLASSES[self.engine]
        engine = getattr(import_module(f"{__name__}.{module}"), name)
        return engine(checkpoint, self.device, self.precision)
