"""The cuda back end: a forward pass is one launch of the graph for its bucket of token counts."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from statistics import median
from subprocess import CalledProcessError

import numpy as np
import torch
from numpy.typing import NDArray
from triton.errors import TritonError

from crosslane.backends.base import Backend, Device, Lane, Worked
from crosslane.backends.cpu import topology
from crosslane.backends.cuda import _link
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.layout import Layout, page_bytes
from crosslane.backends.cuda.link import PORTS, Port, Runner
from crosslane.backends.cuda.lowering import Lowered, Slicing, Span, flops_per_token
from crosslane.backends.cuda.memory import Block, budget_of
from crosslane.backends.cuda.paging import MAX_PICKS, StepBucket, step_size, step_sizes
from crosslane.backends.cuda.staging import MAX_SEQUENCES, Bucket, bucket_size, bucket_sizes
from crosslane.backends.cuda.streams import Place, give_back, setup_stream, take_stream
from crosslane.backends.cuda.suspension import suspension_of
from crosslane.backends.cuda.tuning import choices, choose, setting
from crosslane.errors import DeviceError
from crosslane.preemption._gate import Gate
from crosslane.program import Batch, Floats, Input, Program, Rows, Step

_MAX_TOKENS = 32768
_STEP_TOKENS = 1024
_HEADROOM = 2**29  # bytes that the driver takes, for kernels and graphs, outside of any block
_MAX_MAPPED = 1024  # tokens. Past that, a transfer takes long enough to be worth hiding.
# From PyTorch and the driver, and from Triton's compiler, its C build and its cache.
_FAILURES = (RuntimeError, TritonError, CalledProcessError, OSError)


class CudaBackend(Backend):
    ports = PORTS

    def __init__(
        self, gpu: Device, precision: str, memory: int | None = None, reserve: float | None = None
    ) -> None:
        """`memory` is the budget, in bytes, of all the models on this GPU.

        With `reserve`, offline lanes keep off that share of the SMs, and are never suspended.
        """
        self.device, self.precision = gpu.name, precision
        self.station = gpu.name
        self.hardware = setting(gpu.model)
        self.cpus = topology.cpus_near(gpu.numa_nodes)
        self._device, self._memory, self._reserve = torch.device(gpu.name), memory, reserve

    @cached_property
    def gate(self) -> Gate:  # type: ignore[override]
        return suspension_of(self._device).gate

    @property
    def marker(self) -> NDArray[np.uint32]:
        return suspension_of(self._device).marker

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        """Batches shrink, down to one sequence, until this and an offline lane fit the budget."""
        with self._loading():
            tokens, layout, block = self._fit(program, max_tokens or _MAX_TOKENS, offline=False)
            stream, turns = suspension_of(self._device).online_stream()
            place = Place(self._device, urgent=True)
            core = _Core(Lowered(program, layout, block), stream, turns, place)
            return _CudaLane(program, tokens, core, block, owns_stream=True)

    def compile_paged(self, program: Program, pages: int, max_tokens: int | None = None) -> Lane:
        tokens = max_tokens or _STEP_TOKENS
        with self._loading():
            layout, port = self._paged_layout(program, tokens, pages)
            block = budget_of(self._device, self._memory).block(layout.total_bytes + port)
            lowered = Lowered(program, layout, block)
            stream, turns = suspension_of(self._device).online_stream()
            core = _Core(lowered, stream, turns, Place(self._device, urgent=True))
            return _PagedLane(program, tokens, core, block, owns_stream=True, pages=pages)

    def page_bytes(self, program: Program) -> int:
        return page_bytes(program, self.precision)

    def spare_bytes(self, program: Program) -> float:
        """It leaves room for offline lanes too. Each Input starts a part, with its own lanes."""
        starts = (at for at, op in enumerate(program.ops) if at and isinstance(op, Input))
        needed = 0
        for start, stop in pairwise([0, *starts, len(program.ops)]):
            part = replace(program, ops=program.ops[start:stop])
            layout, port = self._paged_layout(part, _STEP_TOKENS, 0)
            needed += layout.total_bytes + layout.working_bytes + 2 * port
        room = budget_of(self._device, self._memory).room()
        if room is None:
            with self._loading():
                room = torch.cuda.mem_get_info(self._device)[0] - _HEADROOM
        return room - needed

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        """Unless it is paged, its batches are small enough for the longest op to fit in a slice."""
        assert isinstance(whole, _CudaLane)
        with self._loading():
            suspension, tokens = suspension_of(self._device), whole.max_tokens
            slicing = None if self._reserve else suspension.slicing(self.precision)
            if program.paged:
                layout, port = self._paged_layout(program, tokens, whole.pages)
                block = budget_of(self._device, self._memory).block(layout.working_bytes + port)
            else:
                longest = max(map(flops_per_token, program.ops))
                while slicing and tokens * longest > slicing.flops and tokens > _MAX_MAPPED:
                    tokens //= 2
                tokens, layout, block = self._fit(program, tokens, offline=True)
            lowered = Lowered(program, layout, block, like=whole.core.lowered)
            place = Place(self._device, reserve=self._reserve)
            core = _Core(lowered, *suspension.offline_stream(self._reserve), place, slicing)
            return type(whole)(program, tokens, core, block, owns_stream=False, pages=whole.pages)

    def compile_part(self, part: Program, whole: Lane, max_tokens: int) -> Lane:
        assert isinstance(whole, _CudaLane)
        tokens = max(min(max_tokens, whole.max_tokens), part.max_length)
        size = PORTS * Port.device_bytes(Span.of(part), Bucket(bucket_size(tokens)))
        with self._loading():
            block = budget_of(self._device, self._memory).block(size)
            return _CudaLane(part, tokens, whole.core, block, owns_stream=False)

    def _paged_layout(self, program: Program, tokens: int, pages: int) -> tuple[Layout, int]:
        """With the bytes of a port."""
        layout = Layout(program, self.precision, StepBucket.of(program, tokens), pages)
        return layout, Port.device_bytes(Span.of(program), layout.largest)

    def _fit(self, program: Program, tokens: int, offline: bool) -> tuple[int, Layout, Block]:
        budget, span = budget_of(self._device, self._memory), Span.of(program)
        while True:
            tokens = max(tokens, program.max_length)
            layout = Layout(program, self.precision, Bucket(bucket_size(tokens)))
            ports = PORTS * Port.device_bytes(span, layout.largest)
            size = ports + (layout.working_bytes if offline else layout.total_bytes)
            spare = 0 if offline else ports + layout.working_bytes
            if budget.has_room(size + spare) or tokens == program.max_length:
                return tokens, layout, budget.block(size)
            tokens //= 2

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
    place: Place
    slicing: Slicing | None = None


class _CudaLane(Lane):
    padded = staticmethod(bucket_size)
    _sizes = staticmethod(bucket_sizes)

    def __init__(
        self,
        program: Program,
        max_tokens: int,
        core: _Core,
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
            for size in sizes:
                for port, lock in enumerate(self._locks):
                    with lock:
                        self._runner(size, port)
            with suspension_of(self._device).drained():
                torch.cuda.empty_cache()  # of what tuning borrowed
        except _FAILURES as error:
            raise _failure(self._device, error) from error

    def _forward(self, batch: Batch, rows: Floats | None, port: int) -> Worked:
        try:
            return self._runner(self._size_for(batch), port)(batch, rows)
        except _FAILURES as error:
            raise _failure(self._device, error) from error

    def _size_for(self, batch: Batch) -> int:
        return bucket_size(batch.token_count)

    def _bucket(self, size: int) -> Bucket:
        return Bucket(size)

    def _runner(self, size: int, port: int) -> Runner:
        if (size, port) not in self._runners:
            self._runners[size, port] = self._fastest(self._bucket(size), port)
        return self._runners[size, port]

    def _fastest(self, bucket: Bucket, port: int) -> Runner:
        """Mapped or copied, whichever gets a batch of this size there and back sooner."""
        if self.paged or bucket.tokens > _MAX_MAPPED or not self.core.place.urgent:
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
        with _setting_up(self._capturing), self.core.turns:
            self.core.stream.synchronize()
            ends = self._ports[port].ends(bucket, mapped)
            launches = self.core.lowered.launches(
                self._span, bucket, *ends, choose, self.core.slicing
            )
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            capture(launches, graph)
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


class _PagedLane(_CudaLane):
    padded = staticmethod(step_size)
    _sizes = staticmethod(step_sizes)

    def _size_for(self, batch: Batch) -> int:
        assert isinstance(batch, Step)
        return step_size(max(batch.token_count, len(batch.picks)))

    def _bucket(self, size: int) -> Bucket:
        return replace(self.core.lowered.largest, tokens=size)


@contextmanager
def _setting_up(stream: torch.cuda.Stream) -> Iterator[None]:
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


def _failure(device: object, error: Exception) -> DeviceError:
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return DeviceError(f"{device} is out of memory; free some, or use the cpu")
    return DeviceError(f"{device} failed: {str(error).partition(chr(10))[0]}")
