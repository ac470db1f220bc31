"""The cuda back end: it fits a Program into the memory of a GPU, and gives it lanes."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from crosslane.backends.base import Backend, Device, Lane
from crosslane.backends.cpu import topology
from crosslane.backends.cuda.item_buckets import ItemBucket
from crosslane.backends.cuda.lanes import (
    FAILURES,
    MAX_MAPPED,
    Core,
    CudaLane,
    ItemLane,
    PagedLane,
    failure,
    setting_up,
)
from crosslane.backends.cuda.layout import Layout, page_bytes
from crosslane.backends.cuda.link import PORTS, Port
from crosslane.backends.cuda.lowering import Lowered, Span, flops_per_row
from crosslane.backends.cuda.memory import Block, budget_of
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.cuda.persistent.kernel import Persistent
from crosslane.backends.cuda.persistent.phases import UnsuitedError
from crosslane.backends.cuda.staging import MAX_SEQUENCES, Bucket, bucket_size
from crosslane.backends.cuda.streams import Place, setup_stream
from crosslane.backends.cuda.suspension import suspension_of
from crosslane.backends.cuda.tuning import setting
from crosslane.preemption._gate import Gate
from crosslane.program import Op, Program, Rows
from crosslane.program.splits import parts_of

_MAX_TOKENS = 32768
_ITEM_TOKENS = 16384  # Items are slow to stage, which only the batch before can hide.
_STEP_TOKENS = 1024
_HEADROOM = 2**29  # bytes that the driver takes, for kernels and graphs, outside of any block

log = logging.getLogger("crosslane")


class CudaBackend(Backend):
    ports = PORTS

    def __init__(
        self,
        gpu: Device,
        precision: str,
        memory: int | None = None,
        reserve: float | None = None,
        resident: bool = False,
    ) -> None:
        """`memory` is the budget, in bytes, of all the models on this GPU.

        With `reserve`, offline lanes keep off that share of the SMs, and are never suspended. With
        `resident` as well, a model's persistent kernel may stay on them.
        """
        self.device, self.precision = gpu.name, precision
        self.station = gpu.name
        self.hardware = setting(gpu.model) + f" resident on {reserve}" * resident
        self._resident = resident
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
            tokens, layout, block = self._fit(
                program, _most_tokens(program, max_tokens), offline=False
            )
            core = self._online_core(program, layout, block)
            kind = CudaLane if program.form is None else ItemLane
            return kind(program, tokens, core, block, owns_stream=True)

    def compile_paged(self, program: Program, pages: int, max_tokens: int | None = None) -> Lane:
        tokens = max_tokens or _STEP_TOKENS
        with self._loading():
            layout, port = self._paged_layout(program, tokens, pages)
            block = budget_of(self._device, self._memory).block(layout.total_bytes + port)
            core = self._online_core(program, layout, block)
            return PagedLane(program, tokens, core, block, owns_stream=True, pages=pages)

    def page_bytes(self, program: Program) -> int:
        return page_bytes(program, self.precision)

    def spare_bytes(self, program: Program) -> float:
        """It leaves room for offline lanes too. Each part has its own lanes."""
        needed = 0
        for part in parts_of(program):
            layout, port = self._paged_layout(part, _STEP_TOKENS, 0)
            needed += layout.total_bytes + layout.working_bytes + 2 * port
        room = budget_of(self._device, self._memory).room()
        if room is None:
            with self._loading():
                room = torch.cuda.mem_get_info(self._device)[0] - _HEADROOM
        return room - needed

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        """Unless it is paged, its batches are small enough for it to be suspended soon."""
        assert isinstance(whole, CudaLane)
        with self._loading():
            suspension, tokens = suspension_of(self._device), whole.max_tokens
            slicing = None if self._reserve else suspension.slicing(self.precision)
            if program.paged:
                layout, port = self._paged_layout(program, tokens, whole.pages)
                block = budget_of(self._device, self._memory).block(layout.working_bytes + port)
            else:
                flops = [flops_per_row(op) * _rows_per_token(program, op) for op in program.ops]
                if slicing:
                    each, most = max(flops), slicing.flops
                else:
                    each, most = sum(flops), suspension.batch_flops(self.precision)
                while not self._reserve and tokens * each > most and tokens > MAX_MAPPED:
                    tokens //= 2
                tokens, layout, block = self._fit(program, tokens, offline=True)
            lowered = Lowered(program, layout, block, like=whole.core.lowered)
            place = Place(self._device, reserve=self._reserve)
            core = Core(lowered, *suspension.offline_stream(self._reserve), place, slicing)
            return type(whole)(program, tokens, core, block, owns_stream=False, pages=whole.pages)

    def compile_part(self, part: Program, whole: Lane, max_tokens: int) -> Lane:
        assert isinstance(whole, CudaLane)
        tokens = max(min(max_tokens, whole.max_tokens), part.max_length)
        size = PORTS * Port.device_bytes(Span.of(part), Bucket(bucket_size(tokens)))
        with self._loading():
            block = budget_of(self._device, self._memory).block(size)
            return CudaLane(part, tokens, whole.core, block, owns_stream=False)

    def _online_core(self, program: Program, layout: Layout, block: Block) -> Core:
        """A persistent kernel needs its SMs all at once, so with `reserve` it keeps to those."""
        lowered, suspension = Lowered(program, layout, block), suspension_of(self._device)
        resides = self._resident and program.output.rows is Rows.SEQUENCES and not program.form
        persistent = home = None
        try:
            if resides or not self._reserve:
                kernel = Persistent.of(program, layout, lowered.weights, self._device)
                if self._reserve and not (home := suspension.home(self._reserve)):
                    raise UnsuitedError("a gate that the GPU cannot see")
                persistent = kernel
        except UnsuitedError as cause:
            level, kind = (logging.WARNING, "resident") if resides else (logging.INFO, "persistent")
            log.log(level, "this model has no %s kernel, because of %s", kind, cause)
        place = Place(self._device, urgent=True)
        return Core(lowered, *suspension.online_stream(), place, None, persistent, home)

    def _paged_layout(self, program: Program, tokens: int, pages: int) -> tuple[Layout, int]:
        """With the bytes of a port."""
        layout = Layout(program, self.precision, StepBucket.of(program, tokens), pages)
        return layout, Port.device_bytes(Span.of(program), layout.largest)

    def _fit(self, program: Program, tokens: int, offline: bool) -> tuple[int, Layout, Block]:
        budget, span = budget_of(self._device, self._memory), Span.of(program)
        while True:
            tokens = max(tokens, program.max_length)
            largest = Bucket(bucket_size(tokens))
            if program.form is not None:
                tokens -= tokens % program.max_length
                largest = ItemBucket.of(program, tokens)
            layout = Layout(program, self.precision, largest)
            ports = PORTS * Port.device_bytes(span, layout.largest)
            size = ports + (layout.working_bytes if offline else layout.total_bytes)
            spare = 0 if offline else ports + layout.working_bytes
            if budget.has_room(size + spare) or tokens == program.max_length:
                return tokens, layout, budget.block(size)
            tokens //= 2

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with setting_up(setup_stream(self._device)), topology.running_on(self.cpus):
                yield
        except FAILURES as error:
            raise failure(self.device, error) from error


def _most_tokens(program: Program, asked: int | None) -> int:
    """In a batch. Items come in the nearest power of two: 64 images, for most vision models."""
    if program.form is None:
        return asked or _MAX_TOKENS
    length = program.max_length
    usual = length << max(0, round(math.log2(_ITEM_TOKENS / length)))
    return min(asked or usual, MAX_SEQUENCES * length)


def _rows_per_token(program: Program, op: Op) -> float:
    return program.rows_of_each(op.out) / program.max_length
