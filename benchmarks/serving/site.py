"""A server, and the workers that its suites need, made ready together."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import BenchmarkError
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.prose import Prose
from benchmarks.report import Report
from benchmarks.results import Figure
from benchmarks.serving.loader import Shape
from benchmarks.serving.samples import Loaded, Vectors
from benchmarks.serving.server import Server
from benchmarks.worker import Worker
from benchmarks.workloads import QUERY_LENGTH

PATIENCE = 20  # seconds past a round's end, after which a worker has hung
RAMP = 0.5  # seconds for which bulk clients run before anything is timed
# So many clients keep many batches waiting, and a quarter of the queue at most.
SHAPES = Shape(256, 50, clients=24), Shape(256, 512, clients=8)
_DRY_SHAPES = Shape(256, 50, clients=2), Shape(16, 512, clients=2)  # NumPy's attention is slow
_QUERIES = 2**13


@dataclass
class Site:
    options: Options
    launcher: Launcher
    report: Report
    model: str
    checkpoint: Checkpoint
    on_gpu: bool
    _stack: ExitStack = field(default_factory=ExitStack)
    _workers: list[Worker] = field(default_factory=list)

    def start(self, suites: Sequence[str]) -> None:
        """`suites` are those that will run here. The first names the logs."""
        options, self._name = self.options, f"{suites[0]}-{self.model}"
        is_dry = options.accelerator != "cuda"
        device = "cpu" if not self.on_gpu else "cpu,reference" if is_dry else "auto"
        flags = ["--device", device, *options.server_flags]
        self.report.note(f"starting a server of {self.model}, with {' '.join(flags)}")
        if has_batches := "serving-batch" in suites:
            # Not in /tmp, which may be memory.
            self.folder = Path(self._stack.enter_context(TemporaryDirectory(dir=options.cache)))
            flags += ["--data-dir", str(self.folder / "data")]
        server = Server(self.launcher, self._name, [str(self.checkpoint.folder), *flags])
        self.server = self._stack.enter_context(closing(server))

        self.asker = self.hire("asker:Asker")
        self.direct = self.hire("direct:Direct", options, self.checkpoint, self.on_gpu)
        if has_batches:
            self.peer = self.hire("batch.peer:Peer", options, self.checkpoint, self.folder)
        if {"serving-tail", "serving-bulk"} & {*suites}:
            self.shapes = [
                shape._replace(clients=options.clients or shape.clients)
                for shape in (_DRY_SHAPES if is_dry else SHAPES)
            ]
            self._loader = self.hire("loader:Loader", self.checkpoint, self.shapes)
        prose = Prose(self.checkpoint.tokenizer(), "serving")
        texts = {text.lower(): text for text in prose.write([QUERY_LENGTH] * _QUERIES)}
        self._queries = cycle(texts.values())
        for worker in self._workers:
            worker.receive()
        self.address = server.until_ready()
        self._warm: set[Shape] = set()

    @property
    def is_whole(self) -> bool:
        is_running = self.server.process.poll() is None
        return is_running and not any(worker.is_closed for worker in self._workers)

    def close(self) -> None:
        self._stack.close()
        self._workers.clear()

    def hire(self, runner: str, *arguments: object, launcher: Launcher | None = None) -> Worker:
        """A worker that has been sent `open`, and whose reply is still to be received."""
        name = f"{self._name}-{runner.partition(':')[0]}"
        worker = Worker(launcher or self.launcher, name, f"{__package__}.{runner}")
        self._workers.append(self._stack.enter_context(closing(worker)))
        worker.send("open", *arguments)
        return worker

    def queries(self, count: int) -> list[str]:
        return list(islice(self._queries, count))

    def check(self, *samples: Vectors) -> Figure:
        return self.direct.call("check", *samples, within=3 * PATIENCE)

    @contextmanager
    def saturated(self, shape: Shape, seconds: float) -> Iterator[list[Loaded]]:
        """Bulk clients run for the block's first `seconds`. After it, the list has their result."""
        if shape not in self._warm:  # the first requests may start helpers, or compile kernels
            self._loader.call("saturate", self.address, shape, 0, self.launcher.timeout)
            self._warm.add(shape)
        until, result = time.monotonic() + RAMP + seconds, []
        self._loader.send("saturate", self.address, shape, until, within=seconds + PATIENCE)
        try:
            time.sleep(RAMP)
            yield result
        except Exception:
            with suppress(BenchmarkError):  # or the next request would get this one's reply
                self._loader.receive()
            raise
        result.append(self._loader.receive())
