"""The cpu back end: a forward pass is one native call, with the GIL released."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np

from crosslane.backends.base import Backend, Lane, Worked
from crosslane.backends.cpu import _native, topology
from crosslane.backends.cpu._native import Type
from crosslane.backends.cpu.buffers import Types
from crosslane.backends.cpu.discovery import find_cpu
from crosslane.backends.cpu.grouping import group_items
from crosslane.backends.cpu.lowering import lower, result_width, weight_bytes
from crosslane.errors import CrosslaneError, DeviceError
from crosslane.preemption.gates import gate_of
from crosslane.program import PAGE_TOKENS, Batch, Floats, Program, Rows, Step

MAX_THREADS = 1024

# Enough for the threads to finish a batch together, and few enough for Ctrl-C to be prompt.
_TOKENS_PER_THREAD = 2048
# Suspensions stretch an offline batch, so it is smaller: about 0.2 s of a thread's work in fp32.
_OFFLINE_PRODUCTS = 1 << 33
# A step reads every weight once, which takes about as long as multiplying a few dozen rows.
_STEP_TOKENS, _STEP_TOKENS_PER_THREAD, _MOST_STEP_TOKENS = 256, 32, 1024
_MOST_PICKS = 128  # each is a row of logits
_PAGE_UNIT = 8192  # bytes. An odd number of them spreads a head's pages over the cache sets.

# Models share a pool and take turns, so that one's spinning threads never slow another's.
_pools: WeakValueDictionary[tuple[int, ...], _native.ThreadPool] = WeakValueDictionary()
_offline_pools: WeakValueDictionary[tuple[int, ...], _native.OfflinePool] = WeakValueDictionary()


class CpuBackend(Backend):
    # With no copies to hide, the second port only saves a thread's waking after a short batch.
    ports, lead = 2, 0.002

    def __init__(
        self,
        precision: str = "auto",
        threads: int | None = None,
        kernels: _native.Kernels | None = None,
        cpus: tuple[int, ...] = (),
    ) -> None:
        """The threads stay within `cpus`, unless more are asked for than it has."""
        cpu = find_cpu()
        self.device, self.precision = cpu.name, cpu.choose_precision(precision)
        self._kernels = kernels or _native.usable_kernels()[0]
        self._threads = threads or min(topology.default_threads(), len(cpus) or MAX_THREADS)
        if self._threads > MAX_THREADS:
            raise DeviceError(f"the cpu runs at most {MAX_THREADS} threads, not {threads}")
        self.cpus = cpus if self._threads <= len(cpus) else ()
        self.gate = gate_of(self.device)
        self.station = self.device, self._threads, self.cpus
        self.hardware = f"{cpu.model} {self._kernels.name} {self._threads} threads"

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        tokens = max_tokens or _whole_items(program, _TOKENS_PER_THREAD) * self._threads
        return self._compile(program, tokens, 0)

    def compile_paged(self, program: Program, pages: int, max_tokens: int | None = None) -> Lane:
        """A page takes no memory until it is first written."""
        tokens = min(max(_STEP_TOKENS, _STEP_TOKENS_PER_THREAD * self._threads), _MOST_STEP_TOKENS)
        return self._compile(program, max_tokens or tokens, pages)

    def page_bytes(self, program: Program) -> int:
        size = PAGE_TOKENS * program.cached_width * (2 if self._caches_in_f16(program) else 4)
        return size and (-(-size // _PAGE_UNIT) | 1) * _PAGE_UNIT

    def spare_bytes(self, program: Program) -> float:
        return topology.memory_bytes() - weight_bytes(program, self._types())

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        assert isinstance(whole, _CpuLane)
        forward = whole.share()
        with _explaining_memory_errors():
            pool = _offline_pool(self._threads, self.cpus)
            native = _native.OfflineLane(forward, pool, self.gate)
        tokens = whole.max_tokens if program.paged else _offline_tokens(program) * self._threads
        return _CpuLane(program, tokens, whole.pages, forward, native)

    def _compile(self, program: Program, max_tokens: int, pages: int) -> Lane:
        step_tokens = max_tokens if program.paged else 0
        forward = _native.Forward(self._kernels, program.max_length, step_tokens)
        with _explaining_memory_errors():
            forward.reserve_cache(pages, self.page_bytes(program), self._caches_in_f16(program))
            lower(program, self._types(), forward)
            native = _native.Lane(forward, _pool(self._threads, self.cpus), self.gate)
        return _CpuLane(program, max_tokens, pages, forward, native)

    def _caches_in_f16(self, program: Program) -> bool:
        return self.precision != "fp32" or program.is_quantized

    def _types(self) -> Types:
        if self.precision == "int8":
            return Types(Type.I8, Type.BF16 if self._kernels.native_bf16 else Type.F32)
        both = Type.BF16 if self.precision == "bf16" else Type.F32
        return Types(both, both)


class _CpuLane(Lane):
    @staticmethod
    def padded(tokens: int) -> int:
        return tokens + -tokens % _native.BAND

    def __init__(
        self,
        program: Program,
        max_tokens: int,
        pages: int,
        forward: _native.Forward,
        native: _native.Lane | _native.OfflineLane,
    ) -> None:
        if program.paged:
            super().__init__(program, max_tokens, min(max_tokens, _MOST_PICKS), 1, pages)
        else:
            super().__init__(program, max_tokens, max_tokens, CpuBackend.ports)
        self._shared, self._native = forward, native
        self._by_token, self._width = program.output.rows is Rows.TOKENS, result_width(program)
        self._output = program.output

    def share(self) -> _native.Forward:
        """The steps and their weights, which live until the last lane that has them is closed."""
        try:
            return self._shared
        except AttributeError:
            raise CrosslaneError("the model is closed; load it again") from None

    def stand_by(self, seconds: float) -> None:
        native = getattr(self, "_native", None)  # unless it is closed
        if isinstance(native, _native.Lane):
            native.stand_by(seconds)

    def close(self) -> None:
        """It does not wait for an offline batch, which gets no core while the machine is busy."""
        if not isinstance(getattr(self, "_native", None), _native.OfflineLane):
            super().close()
        elif not self._closed:
            self._closed = True
            self._release()  # a batch in flight keeps what it uses

    def _forward(self, batch: Batch, rows: Floats | None, _port: int) -> Worked:
        native: _native.Lane | _native.OfflineLane | None = getattr(self, "_native", None)
        if native is None:
            raise CrosslaneError("the model is closed; load it again")
        try:
            if isinstance(batch, Step):
                count = batch.token_count if self._by_token else len(batch.picks)
                out = np.empty((count, self._width), np.float32)
                times = native.run(
                    batch.tokens, batch.offsets, 0, rows, out, batch.pages, batch.picks
                )
                return out[:, : self._output.width], *times
            count = batch.token_count if self._by_token else batch.sequence_count
            out = np.empty((count * self._output.pixels, self._width), np.float32)
            return out, *native.run(
                batch.tokens, batch.offsets, batch.pool_from, rows, out, None, None, batch.items
            )
        except RuntimeError as error:
            raise DeviceError(f"cannot start the cpu's threads ({error}); use fewer") from error

    def _release(self) -> None:
        del self._shared, self._native


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise DeviceError(
            "there is not enough memory for the model; try int8, or fewer threads"
        ) from None


def _offline_tokens(program: Program) -> int:
    """For each thread. With room for less than the longest sequence, some would get none."""
    tokens = int(_OFFLINE_PRODUCTS // max(sum(map(program.products, program.ops)), 1))
    return _whole_items(program, min(max(tokens, program.max_length), _TOKENS_PER_THREAD))


def _whole_items(program: Program, tokens: int) -> int:
    """So that each thread gets as many as the next, and at least a group."""
    if program.form is None:
        return tokens
    return max(tokens // program.max_length, group_items(program)) * program.max_length


def _pool(threads: int, near: tuple[int, ...]) -> _native.ThreadPool:
    # A pool that takes only some of its CPUs is left unpinned: otherwise every process on the
    # machine would pick the same ones.
    allowed = topology.allowed_cpus()
    cpus = list(near) or (allowed if threads == len(allowed) else [])
    return _pools.setdefault((threads, *cpus), _native.ThreadPool(threads, cpus))


def _offline_pool(threads: int, near: tuple[int, ...]) -> _native.OfflinePool:
    cpus = list(near) or topology.allowed_cpus()
    return _offline_pools.setdefault((threads, *cpus), _native.OfflinePool(threads, cpus))
