"""The seam between the engine and a device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from threading import Lock

import numpy as np

from crosslane.errors import CrosslaneError, DeviceError, InputError
from crosslane.program import Batch, Floats, Program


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
    """A Program compiled for one device, with its own arena. It runs one batch at a time."""

    def __init__(self, program: Program, max_tokens: int, max_sequences: int) -> None:
        self.max_tokens = max(max_tokens, program.max_length)
        self.max_sequences = max_sequences
        self._max_length = program.max_length
        self._table_sizes = program.table_sizes
        self._lock = Lock()
        self._closed = False

    def run(self, batch: Batch) -> Floats:
        """Return the Program's output as a new array. Any thread may call this."""
        self._check(batch)
        with self._lock:
            if self._closed:
                raise CrosslaneError("the model is closed; load it again")
            return self._forward(batch)

    def close(self) -> None:
        """Wait for the batch in flight, then free the weights and the arena."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._release()

    @abstractmethod
    def _forward(self, batch: Batch) -> Floats: ...

    @abstractmethod
    def _release(self) -> None: ...

    def _check(self, batch: Batch) -> None:
        """Kernels index memory with what a batch holds, so all of it is checked here."""
        tokens, sequences = batch.token_count, batch.sequence_count
        if not (0 < tokens <= self.max_tokens and 0 < sequences <= self.max_sequences):
            raise InputError(
                f"a batch holds 1 to {self.max_tokens} tokens in 1 to {self.max_sequences} "
                f"sequences, not {tokens} in {sequences}"
            )
        if batch.offsets[0] != 0 or batch.offsets[-1] != tokens or batch.pool_from < 0:
            raise InputError("a batch's offsets must span its tokens")
        lengths = batch.lengths.tolist()
        if min(lengths) < 1 or max(lengths) > self._max_length:
            raise InputError(f"a sequence holds 1 to {self._max_length} tokens")
        # Seen as unsigned, a negative index is a huge one.
        largest = np.maximum.reduce(batch.tokens.view(np.uint32), axis=1).tolist()
        for row, kind in enumerate(("token id", "token type", "position")):
            if largest[row] >= self._table_sizes[row]:
                found = np.uint32(largest[row]).astype(np.int32)
                raise InputError(
                    f"{kind} {found} is outside the model's 0 to {self._table_sizes[row] - 1}; "
                    "was it made by another model's tokenizer?"
                )


class Backend(ABC):
    """One device at one precision."""

    device: str
    precision: str

    @abstractmethod
    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        """Pack the weights and fix the memory. `max_tokens` overrides the device's batch size."""
