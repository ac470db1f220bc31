"""The cuda back end: a forward pass is one launch of the graph for its bucket of token counts."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from subprocess import CalledProcessError

import numpy as np
import torch
from triton.errors import TritonError

from crosslane.backends.base import Backend, Device, Lane, Worked
from crosslane.backends.cpu import topology
from crosslane.backends.cuda import _link
from crosslane.backends.cuda.driver import LIBRARY
from crosslane.backends.cuda.graphs import capture, setup_lock
from crosslane.backends.cuda.link import PORTS, Port, Runner
from crosslane.backends.cuda.lowering import Layout, Lowered, Span
from crosslane.backends.cuda.memory import Block, budget_of
from crosslane.backends.cuda.staging import MAX_SEQUENCES, Bucket, bucket_size, bucket_sizes
from crosslane.backends.cuda.streams import give_back, setup_stream, take_stream
from crosslane.backends.cuda.tuning import choices, choose, setting
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats, Program, Rows

_MAX_TOKENS = 32768
_MAX_MAPPED = 1024  # tokens. Past that, a transfer takes long enough to be worth hiding.
# From PyTorch and the driver, and from Triton's compiler, its C build and its cache.
_FAILURES = (RuntimeError, TritonError, CalledProcessError, OSError)


class CudaBackend(Backend):
    ports = PORTS

    def __init__(self, gpu: Device, precision: str, memory: int | None = None) -> None:
        """`memory` is the budget, in bytes, of all the models on this GPU."""
        self.device, self.precision = gpu.name, precision
        self.station = gpu.name
        self.hardware = setting(gpu.model)
        self.cpus = topology.cpus_near(gpu.numa_nodes)
        self._device, self._memory = torch.device(gpu.name), memory

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        """Batches shrink, down to one sequence, until the lane fits in the budget."""
        span, tokens = Span.of(program), max(max_tokens or _MAX_TOKENS, program.max_length)
        with self._loading():
            budget = budget_of(self._device, self._memory)
            while True:
                layout = Layout(program, self.precision, Bucket(bucket_size(tokens)))
                size = layout.total_bytes + PORTS * Port.device_bytes(span, layout.largest)
                if budget.has_room(size) or tokens == program.max_length:
                    break
                tokens = max(tokens // 2, program.max_length)
            block = budget.block(size)
            stream = take_stream(self._device)
            turns = _link.Stream(LIBRARY, stream.cuda_stream)
            core = _Core(Lowered(program, layout, block), stream, turns)
            return _CudaLane(program, tokens, core, block, owns_core=True)

    def compile_part(self, part: Program, whole: Lane, max_tokens: int) -> Lane:
        assert isinstance(whole, _CudaLane)
        tokens = max(min(max_tokens, whole.max_tokens), part.max_length)
        size = PORTS * Port.device_bytes(Span.of(part), Bucket(bucket_size(tokens)))
        with self._loading():
            block = budget_of(self._device, self._memory).block(size)
            return _CudaLane(part, tokens, whole.core, block, owns_core=False)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with _setting_up(setup_stream(self._device)), topology.running_on(self.cpus):
                yield
        except _FAILURES as error:
            raise _failure(self.device, error) from error


@dataclass(frozen=True)
class _Core:
    """What a lane shares with its parts. Their graphs take turns on one stream, and one arena."""

    lowered: Lowered
    stream: torch.cuda.Stream
    turns: _link.Stream


class _CudaLane(Lane):
    padded = staticmethod(bucket_size)

    def __init__(
        self, program: Program, max_tokens: int, core: _Core, block: Block, owns_core: bool
    ) -> None:
        super().__init__(program, max_tokens, MAX_SEQUENCES, PORTS)
        self.core, self._owns_core, self._block = core, owns_core, block
        self._span, self._device = Span.of(program), core.stream.device
        self._capturing = take_stream(self._device)
        self._copying = [take_stream(self._device) for _ in range(PORTS)]
        largest = Bucket(bucket_size(self.max_tokens))
        self._ports = [Port(self._span, largest, block) for _ in range(PORTS)]
        self._senders = [
            _link.Port(core.turns, copies.cuda_stream, *port.addresses())
            for port, copies in zip(self._ports, self._copying, strict=True)
        ]
        self._runners: dict[tuple[int, int], Runner] = {}
        # Even an unfinished or a beaten one is kept: streams.py says what freeing it would do.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm(self) -> None:
        sizes = bucket_sizes(self.max_tokens)
        if len(self._runners) == PORTS * len(sizes):
            return
        try:
            for size in sizes:
                for port, lock in enumerate(self._locks):
                    with lock:
                        self._runner(size, port)
            with setup_lock:
                torch.cuda.empty_cache()  # of what tuning borrowed
        except _FAILURES as error:
            raise _failure(self._device, error) from error

    def _forward(self, batch: Batch, rows: Floats | None, port: int) -> Worked:
        try:
            return self._runner(bucket_size(batch.token_count), port)(batch, rows)
        except _FAILURES as error:
            raise _failure(self._device, error) from error

    def _runner(self, size: int, port: int) -> Runner:
        if (size, port) not in self._runners:
            self._runners[size, port] = self._fastest(Bucket(size), port)
        return self._runners[size, port]

    def _fastest(self, bucket: Bucket, port: int) -> Runner:
        """Mapped or copied, whichever gets a batch of this size there and back sooner."""
        if bucket.tokens > _MAX_MAPPED:
            return self._capture(bucket, port, mapped=False)
        shape = "link {} {}".format(*self._span.words(bucket))
        if (known := choices(self._device).get(shape)) in ("mapped", "copied"):
            return self._capture(bucket, port, known == "mapped")

        runners = {
            way: self._capture(bucket, port, way == "mapped") for way in ("mapped", "copied")
        }
        length = 16 if self.max_length >= 16 else 1
        batch, rows = Batch.of([[0] * length] * (bucket.tokens // length)), None
        if (value := self._span.input) is not None:
            count = batch.token_count if value.rows is Rows.TOKENS else batch.sequence_count
            rows = np.zeros((count, value.width), np.float32)
        times: dict[str, list[float]] = {way: [] for way in runners}
        for way in [*runners] * 15:
            start = time.perf_counter()
            runners[way](batch, rows)
            times[way].append(time.perf_counter() - start)
        winner = min(times, key=lambda way: median(times[way]))
        choices(self._device).set(shape, winner)
        return runners[winner]

    def _capture(self, bucket: Bucket, port: int, mapped: bool) -> Runner:
        # Tuning and trying the launches write to the arena, so no batch may be in it.
        with self.core.turns, _setting_up(self._capturing):
            self.core.stream.synchronize()
            ends = self._ports[port].ends(bucket, mapped)
            launches = self.core.lowered.launches(self._span, bucket, *ends, choose)
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            capture(launches, graph)
        execute = partial(self._senders[port].run, graph.raw_cuda_graph_exec())
        return self._ports[port].runner(bucket, mapped, execute)

    def _release(self) -> None:
        streams = [self._capturing, *self._copying, *[self.core.stream] * self._owns_core]
        with setup_lock:
            self._runners.clear()
            del self._graphs, self._senders, self._ports, self._block, self.core
            gc.collect()  # the steps refer back to their Lowered
            try:
                torch.cuda.empty_cache()
            except RuntimeError:  # the GPU has failed, and its streams are no use to anyone
                return
        for stream in streams:
            give_back(stream)


@contextmanager
def _setting_up(stream: torch.cuda.Stream) -> Iterator[None]:
    with (
        setup_lock,
        torch.cuda.device(stream.device),
        torch.cuda.stream(stream),
        torch.inference_mode(),
    ):
        try:
            yield
        finally:
            stream.synchronize()


def _failure(device: object, error: Exception) -> DeviceError:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return DeviceError(f"{device} is out of memory; free some, or use the cpu")
    return DeviceError(f"{device} failed: {str(error).partition(chr(10))[0]}")
