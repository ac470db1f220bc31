"""A lane on a GPU: a forward pass is one launch of the graph for its bucket."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from subprocess import CalledProcessError

import numpy as np
import torch
from triton.errors import TritonError

from crosslane.backends.base import Lane, Worked
from crosslane.backends.cuda import _link
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.item_buckets import item_count, item_counts
from crosslane.backends.cuda.kernels.launch import compile_ahead
from crosslane.backends.cuda.link import PORTS, Port, Runner
from crosslane.backends.cuda.lowering import Lowered, Slicing, Span
from crosslane.backends.cuda.memory import Block
from crosslane.backends.cuda.paging import MAX_PICKS, step_size, step_sizes
from crosslane.backends.cuda.staging import MAX_SEQUENCES, Bucket, bucket_size, bucket_sizes
from crosslane.backends.cuda.streams import Place, give_back, take_stream
from crosslane.backends.cuda.suspension import suspension_of
from crosslane.backends.cuda.tuning import Foresight, choices, choose
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats, Program, Rows, Step

MAX_MAPPED = 1024  # tokens. Past that, a transfer takes long enough to be worth hiding.
# From PyTorch and the driver, and from Triton's compiler, its C build and its cache.
FAILURES = (RuntimeError, TritonError, CalledProcessError, OSError)


@dataclass(frozen=True)
class Core:
    """What a lane shares with its parts. Their graphs take turns on one stream, and one arena."""

    lowered: Lowered
    stream: torch.cuda.Stream
    turns: _link.Stream
    place: Place
    slicing: Slicing | None = None


class CudaLane(Lane):
    padded = staticmethod(bucket_size)
    _sizes = staticmethod(bucket_sizes)

    def __init__(
        self,
        program: Program,
        max_tokens: int,
        core: Core,
        block: Block,
        owns_stream: bool,
        pages: int = 0,
    ) -> None:
        # A step waits for the tokens of the one before, so a second port would hide nothing.
        ports = 1 if program.paged else PORTS
        sequences = min(MAX_PICKS, max_tokens) if program.paged else MAX_SEQUENCES
        super().__init__(program, max_tokens, sequences, ports, pages)
        self.core, self._owns_stream, self._block = core, owns_stream, block
        self._span, self._device = Span.of(program), core.stream.device
        self.draws = self.paged and self._span.output.rows is Rows.PICKS
        self._pool = torch.cuda.graph_pool_handle()  # for what cuDNN and users' kernels borrow
        self._capturing = take_stream(core.place)
        self._copying = [take_stream(Place(self._device, core.place.urgent)) for _ in range(ports)]
        largest = self._bucket(self.padded(self.max_tokens))
        self._ports = [Port(self._span, largest, block) for _ in range(ports)]
        self._senders = [
            _link.Port(core.turns, copies.cuda_stream, *port.addresses())
            for port, copies in zip(self._ports, self._copying, strict=True)
        ]
        self._runners: dict[tuple[int, int], Runner] = {}
        # Even an unfinished or a beaten one is kept: streams.py says what freeing it would do.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm(self) -> None:
        sizes = self._sizes(self.max_tokens)
        if len(self._runners) == len(self._locks) * len(sizes):
            return
        try:
            with self._locks[0], setting_up(self._capturing):
                compile_ahead(partial(self._foresee, sizes))
            for size in sizes:
                for port, lock in enumerate(self._locks):
                    with lock:
                        self._runner(size, port)
            with suspension_of(self._device).drained():
                torch.cuda.empty_cache()  # of what tuning borrowed
        except FAILURES as error:
            raise failure(self._device, error) from error

    def _foresee(self, sizes: list[int]) -> None:
        foresight = Foresight()
        for bucket in map(self._bucket, sizes):
            ends = self._ports[0].ends(bucket, mapped=False)
            self.core.lowered.built_in(self._span, bucket, *ends, foresight)

    def _forward(self, batch: Batch, rows: Floats | None, port: int) -> Worked:
        try:
            return self._runner(self._size_for(batch), port)(batch, rows)
        except FAILURES as error:
            raise failure(self._device, error) from error

    def _size_for(self, batch: Batch) -> int:
        return self.padded(batch.token_count)

    def _bucket(self, size: int) -> Bucket:
        return Bucket(size)

    def _runner(self, size: int, port: int) -> Runner:
        if (size, port) not in self._runners:
            self._runners[size, port] = self._fastest(self._bucket(size), port)
        return self._runners[size, port]

    def _fastest(self, bucket: Bucket, port: int) -> Runner:
        """Mapped or copied, whichever gets a batch of this size there and back sooner."""
        if self.paged or bucket.tokens > MAX_MAPPED or not self.core.place.urgent:
            return self._capture(bucket, port, mapped=False)
        shape = "link {} {}".format(*self._span.words(bucket))
        if (known := choices(self._device).get(shape)) in ("mapped", "copied"):
            return self._capture(bucket, port, known == "mapped")

        runners = {
            way: self._capture(bucket, port, way == "mapped") for way in ("mapped", "copied")
        }
        batch, rows = bucket.blank(self.max_length), None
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
        with setting_up(self._capturing), self.core.turns:
            self.core.stream.synchronize()
            ends = self._ports[port].ends(bucket, mapped)
            launches = self.core.lowered.launches(
                self._span, bucket, *ends, choose, self.core.slicing
            )
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            capture(launches, graph, self._pool)
        execute = partial(self._senders[port].run, graph.raw_cuda_graph_exec())
        return self._ports[port].runner(bucket, mapped, execute)

    def _release(self) -> None:
        streams = [self._capturing, *self._copying, *[self.core.stream] * self._owns_stream]
        with suspension_of(self._device).drained():
            self._runners.clear()
            del self._graphs, self._senders, self._ports, self._block, self.core
            gc.collect()  # the steps refer back to their Lowered
            try:
                torch.cuda.empty_cache()
            except RuntimeError:  # the GPU has failed, and its streams are no use to anyone
                return
        for stream in streams:
            give_back(stream)


class PagedLane(CudaLane):
    padded = staticmethod(step_size)
    _sizes = staticmethod(step_sizes)

    def _size_for(self, batch: Batch) -> int:
        assert isinstance(batch, Step)
        return step_size(max(batch.token_count, len(batch.picks)))

    def _bucket(self, size: int) -> Bucket:
        return replace(self.core.lowered.largest, tokens=size)


class ItemLane(CudaLane):
    def padded(self, tokens: int) -> int:  # type: ignore[override]
        return item_count(-(-tokens // self.max_length)) * self.max_length

    def _sizes(self, max_tokens: int) -> list[int]:
        return [count * self.max_length for count in item_counts(max_tokens // self.max_length)]

    def _bucket(self, size: int) -> Bucket:
        return replace(self.core.lowered.largest, tokens=size)


@contextmanager
def setting_up(stream: torch.cuda.Stream) -> Iterator[None]:
    with (
        suspension_of(stream.device).drained(),
        torch.cuda.device(stream.device),
        torch.cuda.stream(stream),
        torch.inference_mode(),
    ):
        try:
            yield
        finally:
            stream.synchronize()


def failure(device: object, error: Exception) -> DeviceError:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return DeviceError(f"{device} is out of memory; free some, or use the cpu")
    return DeviceError(f"{device} failed: {str(error).partition(chr(10))[0]}")
