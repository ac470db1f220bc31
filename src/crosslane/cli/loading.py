"""The flags that say which model to load, and where."""

from dataclasses import dataclass

from crosslane.engine import Model, configure
from crosslane.engine.arguments import byte_count
from crosslane.engine.graphs import is_graph
from crosslane.engine.loading import DEFAULT_MAX_QUEUE, open_model
from crosslane.errors import InputError


def refuse_graph(name: str) -> None:
    if is_graph(name):
        raise InputError(
            f"{name} is an ONNX graph, which takes arrays and not texts or images; run it from "
            "Python with crosslane.load(...).run, or see how it would run with `crosslane plan`"
        )


@dataclass(frozen=True)
class Loader:
    name: str
    device: str
    precision: str
    threads: int | None
    revision: str | None
    gpu_memory: str | None
    plan: str = "auto"
    quantize: str | None = None
    cache: str | None = None
    gpu_layers: int | None = None
    shares: tuple[float, ...] | None = None

    def load(self, *, keep_all: bool = False, max_queue: int = DEFAULT_MAX_QUEUE) -> Model:
        size = self.gpu_memory
        configure(gpu_memory=None if size is None else byte_count("--gpu-memory", size))
        return open_model(
            self.name,
            self.device,
            self.precision,
            self.threads,
            self.revision,
            self.plan,
            max_queue,
            keep_all=keep_all,
            quantize=self.quantize,
            cache=None if self.cache is None else byte_count("--cache", self.cache),
            gpu_layers=self.gpu_layers,
            shares=self.shares,
        )
