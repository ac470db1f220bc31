"""A lane on a GPU: a forward pass is one launch of the graph for its bucket."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from subprocess import CalledProcessError

import numpy as np
import torch
from torch import Tensor
from triton.errors import TritonError

from crosslane.backends.base import Lane, Worked
from crosslane.backends.cuda import _link
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.item_buckets import item_count, item_counts
from crosslane.backends.cuda.kernels.launch import Launch, compile_ahead
from crosslane.backends.cuda.link import PORTS, Port, Runner
from crosslane.backends.cuda.lowering import Lowered, Slicing, Span
from crosslane.backends.cuda.memory import Block
from crosslane.backends.cuda.paging import MAX_PICKS, step_size, step_sizes
from crosslane.backends.cuda.persistent.kernel import Persistent
from crosslane.backends.cuda.persistent.phases import UnsuitedError
from crosslane.backends.cuda.persistent.resident import (
    DeclinedError,
    Home,
    once_settled,
    order,
    unless_declined,
)
from crosslane.backends.cuda.racing import beats, restoring, sample, soonest
from crosslane.backends.cuda.staging import MAX_SEQUENCES, Bucket, bucket_size, bucket_sizes
from crosslane.backends.cuda.streams import Place, give_back, take_stream
from crosslane.backends.cuda.suspension import suspension_of
from crosslane.backends.cuda.tuning import Foresight, choices, choose
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats, Program, Rows, Step

MAX_MAPPED = 1024  # tokens. Past that, a transfer takes long enough to be worth hiding.
GRAPH = "one kernel for each op"
# From PyTorch and the driver, and from Triton's compiler, its C build and its cache.
FAILURES = (RuntimeError, TritonError, CalledProcessError, OSError)

How = Callable[[Bucket, Tensor, Tensor], list[Launch]]  # a pass, from a source to a sink

log = logging.getLogger("crosslane")


@dataclass(frozen=True)
class Core:
    """What a lane shares with its parts. Their graphs take turns on one stream, and one arena."""

    lowered: Lowered
    stream: torch.cuda.Stream
    turns: _link.Stream
    place: Place
    slicing: Slicing | None = None
    persistent: Persistent | None = None  # of the whole Program
    home: Home | None = None  # with one, that runs only as a resident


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
        self._persistent = core.persistent if owns_stream else None
        self._tenant: int | None = None  # the graph that launches its resident kernel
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
            bucket, kernel = self._bucket(size), self._persistent
            runner = self._fastest(bucket, port)
            if kernel and size <= kernel.source.most_tokens:
                runner = self._race(runner, kernel, bucket, port)
            self._runners[size, port] = runner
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
        choices(self._device).set(shape, winner := soonest(runners, batch, rows))
        return runners[winner]

    def _race(self, graph: Runner, kernel: Persistent, bucket: Bucket, port: int) -> Runner:
        """The graph of one kernel for each op, or the persistent kernel if that is sooner."""
        if home := self.core.home:
            name = f"a resident kernel on {home.blocks} SMs"
            make = partial(self._resident, kernel, home, bucket, port)
        else:
            name = "a persistent kernel"
            make = partial(self._capture, bucket, port, not self.paged, kernel.launches)
        shape = f"pass {kernel.source.digest} {bucket.tokens}: {name}"
        make_once = cache(make)
        batch = sample(bucket, self.max_length, self.table_sizes[0] if self.table_sizes else 1)

        def settle() -> Runner:
            try:
                if (way := choices(self._device).get(shape)) not in (GRAPH, name):
                    rival = make_once()
                    with self._on_borrowed_page():
                        way = name if beats(rival, graph, batch) else GRAPH
                    choices(self._device).set(shape, way)
                winner = graph if way == GRAPH else make_once()
            except DeclinedError:
                raise
            except (UnsuitedError, DeviceError, *FAILURES) as cause:
                log.warning("%s is left out: %s", name, str(cause).partition("\n")[0])
                self._persistent = None
                return graph
            if not port:
                log.info("%s runs batches of %d tokens as %s", self._device, bucket.tokens, way)
                if home and way == GRAPH and bucket.tokens == self.padded(1):
                    log.warning("%s is slower than a launch, and is not used; raise reserve", name)
            return partial(unless_declined, winner, graph) if home and way == name else winner

        return once_settled(settle, graph)

    @contextmanager
    def _on_borrowed_page(self) -> Iterator[None]:
        if not self.paged:
            yield
            return
        caches = self.core.lowered.weights.caches.values()
        with setting_up(self._capturing), restoring([c.view(self.pages, -1)[0] for c in caches]):
            yield

    def _resident(self, kernel: Persistent, home: Home, bucket: Bucket, port: int) -> Runner:
        staged = Bucket(min(kernel.source.most_tokens, self.padded(self.max_tokens)))
        if self._tenant is None:
            with setting_up(home.stream):
                launch = kernel.resident(staged, [each.pinned for each in self._ports], home)
                self._tenant = self._graph_of([launch])
        execute = partial(order, home.residence, self._tenant, port, bucket.tokens)
        return self._ports[port].runner(staged, True, execute)

    def _capture(self, bucket: Bucket, port: int, mapped: bool, how: How | None = None) -> Runner:
        # Tuning and trying the launches write to the arena, so no batch may be in it.
        with setting_up(self._capturing), self.core.turns:
            self.core.stream.synchronize()
            ends = self._ports[port].ends(bucket, mapped)
            graph = self._graph_of((how or self._op_by_op)(bucket, *ends))
        return self._ports[port].runner(bucket, mapped, partial(self._senders[port].run, graph))

    def _op_by_op(self, bucket: Bucket, source: Tensor, sink: Tensor) -> list[Launch]:
        core = self.core
        return core.lowered.launches(self._span, bucket, source, sink, choose, core.slicing)

    def _graph_of(self, launches: list[Launch]) -> int:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        capture(launches, graph, self._pool)
        return graph.raw_cuda_graph_exec()

    def _release(self) -> None:
        streams = [self._capturing, *self._copying, *[self.core.stream] * self._owns_stream]
        with suspension_of(self._device).drained():
            self._runners.clear()
            self._persistent = None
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
