"""The seam between the engine and a device."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Lock
from weakref import WeakSet

import numpy as np

from crosslane.errors import CrosslaneError, DeviceError, InputError
from crosslane.preemption._gate import Gate
from crosslane.program import PAGE_TOKENS, Batch, Floats, Program, Rows, Step, Timing
from crosslane.program._rows import extremes

# A lane's output, and when its batch was launched, started and ended: see Timing.
Worked = tuple[Floats, float, float, float]


@dataclass(frozen=True)
class Device:
    """A device as `crosslane devices` shows it."""

    name: str  # what `device=` takes
    model: str
    matrix_units: str
    precisions: tuple[str, ...]  # the first is what "auto" means
    memory_bytes: int | None = None
    numa_nodes: tuple[int, ...] = ()
    threads: int | None = None
    problem: str | None = None  # why it is unusable, and the way out

    def choose_precision(self, precision: str) -> str:
        if precision == "auto":
            return self.precisions[0]
        if precision not in self.precisions:
            offered = ", ".join(self.precisions)
            raise DeviceError(f"{self.name} has no precision {precision!r}; use auto, {offered}")
        return precision


class Lane(ABC):
    """A Program compiled for one device, with its own arena.

    It holds one batch for each of its ports. They compute in turn, but one can be on its way in
    or out while another computes. The lane of a paged Program runs Steps over a cache of `pages`
    pages, and a Step picks at most `max_sequences` tokens.
    """

    draws = False  # whether it takes Steps with `draws`. If not, the host samples from its logits.

    def __init__(
        self, program: Program, max_tokens: int, max_sequences: int, ports: int = 1, pages: int = 0
    ) -> None:
        self.max_tokens = max_tokens if program.paged else max(max_tokens, program.max_length)
        self.paged, self.pages = program.paged, pages
        self.max_sequences = max_sequences
        self.max_length = program.max_length
        self.table_sizes = program.table_sizes
        self.form = program.form
        self._input, self._by_item = program.input, program.output.rows is Rows.PIXELS
        self._locks = [Lock() for _ in range(ports)]
        self._closed = False
        _lanes.add(self)

    @staticmethod
    def padded(tokens: int) -> int:
        """The rows that a batch of this many tokens is charged for."""
        return tokens

    def run(self, batch: Batch, rows: Floats | None = None) -> Floats:
        """Return the Program's output as a new array. `rows` is its Input, if it has one.

        An item's pixels come side by side, in one row.
        """
        return self.run_timed(batch, rows)[0]

    def run_timed(self, batch: Batch, rows: Floats | None = None) -> tuple[Floats, Timing]:
        """Any thread may call this."""
        called = time.monotonic()
        tokens, sequences = batch.token_count, batch.sequence_count
        if not (0 < tokens <= self.max_tokens and 0 < sequences <= self.max_sequences):
            raise InputError(
                f"a batch holds 1 to {self.max_tokens} tokens in 1 to {self.max_sequences} "
                f"sequences, not {tokens} in {sequences}"
            )
        self.check(batch)
        if self._input is not None:
            count = len(batch.picks) if isinstance(batch, Step) else sequences
            shape = tokens if self._input.rows is Rows.TOKENS else count, self._input.width
            if rows is None or rows.shape != shape or rows.dtype != np.float32:
                raise InputError(f"this part of the model starts from float32 rows of {shape}")
        port = len(self._locks) - 1 if self._locks[0].locked() else 0
        with self._locks[port]:
            if self._closed:
                raise CrosslaneError("the model is closed; load it again")
            out, launched, started, ended = self._forward(batch, rows, port)
        if self._by_item:
            out = out.reshape(sequences, -1)
        return out, Timing(called, launched, started, ended, time.monotonic())

    def check(self, batch: Batch) -> None:
        """Kernels index memory with what a batch holds, so all of it is checked here."""
        spans, shortest, longest, id_, type_, position = extremes(batch.tokens, batch.offsets)
        if not spans or batch.pool_from < 0:
            raise InputError("a batch's offsets must span its tokens")
        if shortest < 1 or longest > self.max_length:
            raise InputError(f"a sequence holds 1 to {self.max_length} tokens")
        if self.form is not None or batch.items is not None:
            self._check_items(batch, shortest)
        sizes = self.table_sizes
        if sizes and (id_ >= sizes[0] or type_ >= sizes[1] or position >= sizes[2]):
            kinds = zip(
                ("token id", "token type", "position"), (id_, type_, position), sizes, strict=True
            )
            kind, found, size = next(each for each in kinds if each[1] >= each[2])
            raise InputError(
                f"{kind} {np.uint32(found).astype(np.int32)} is outside the model's 0 to "
                f"{size - 1}; was it made by another model's tokenizer?"
            )
        if self.paged:
            if not isinstance(batch, Step) or position >= self.max_length:
                raise InputError(f"this model runs steps of positions below {self.max_length}")
            if fault := batch.fault(self.pages, self.max_sequences):
                raise InputError(fault)
            if batch.draws and not self.draws:
                raise InputError("this lane gives logits, and draws no tokens")

    def least_batch(self) -> Batch:
        """The smallest that it can run."""
        if self.form is None:
            return Batch.of([[0]])
        return Batch.of_items(np.zeros((1, self.form.size), self.form.dtype), self.max_length)

    def stand_by(self, seconds: float) -> None:  # noqa: B027
        """Spend idle time, for this long, on being ready for a query at once."""

    def warm(self) -> None:  # noqa: B027
        """Do now whatever would make the first batch of some size wait, or take memory."""

    def close(self) -> None:
        """Wait for the batches in flight, then free the weights and the arena."""
        with ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            if not self._closed:
                self._closed = True
                self._release()

    def _check_items(self, batch: Batch, shortest: int) -> None:
        form, items = self.form, batch.items
        if form is None:
            raise InputError("this model takes tokens, not items")
        if (
            items is None
            or items.dtype != form.dtype
            or items.shape != (batch.sequence_count, form.size)
            or not (items.flags.c_contiguous and items.flags.aligned)
            or shortest != self.max_length
        ):
            raise InputError(
                f"this model takes contiguous items of {form.size} {form.dtype.__name__}, "
                f"of {self.max_length} tokens each"
            )

    @abstractmethod
    def _forward(self, batch: Batch, rows: Floats | None, port: int) -> Worked: ...

    @abstractmethod
    def _release(self) -> None: ...


_lanes: WeakSet[Lane] = WeakSet()


def _unlock_in_child() -> None:
    """A batch whose caller has left may have been running at the fork."""
    for lane in _lanes:
        lane._locks = [Lock() for _ in lane._locks]


os.register_at_fork(after_in_child=_unlock_in_child)


class Backend(ABC):
    """One device at one precision."""

    device: str
    precision: str
    hardware: str  # all that its speed depends on, beside the precision
    station: Hashable  # back ends with the same one take turns on the same units
    gate: Gate  # that its online lanes hold, and its offline lanes wait at
    ports: int = 1  # of each of its lanes
    lead: float = math.inf  # how long before its turn a batch is worth binding to a port
    cpus: tuple[int, ...] = ()  # where its host threads belong, if that matters

    @abstractmethod
    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        """Pack the weights and fix the memory. `max_tokens` overrides the device's batch size."""

    def compile_paged(self, program: Program, pages: int, max_tokens: int | None = None) -> Lane:
        """`compile`, for a paged Program, with a cache of so many pages."""
        raise DeviceError(f"{self.device} cannot generate text; use the cpu")

    def page_bytes(self, program: Program) -> int:
        return 4 * PAGE_TOKENS * program.cached_width

    def spare_bytes(self, program: Program) -> float:
        """What would be left for a cache, once `program` was compiled. It may be negative."""
        return math.inf

    @abstractmethod
    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        """A lane that yields to online ones, with `whole`'s weights and cache. Close it first."""

    def compile_part(self, part: Program, whole: Lane, max_tokens: int) -> Lane:
        """Compile one side of a cut of the Program that `whole` runs. Close it before `whole`."""
        return self.compile(part, max_tokens)
