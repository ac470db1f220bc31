"""The cpu back end: a forward pass is one native call, with the GIL released."""

from weakref import WeakValueDictionary

from crosslane.backends.base import Backend, Lane
from crosslane.backends.cpu import _native, topology
from crosslane.backends.cpu._native import Type
from crosslane.backends.cpu.discovery import find_cpu
from crosslane.backends.cpu.lowering import Types, lower
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats, Program

MAX_THREADS = 1024

# Enough for the threads to finish a batch together, and few enough for Ctrl-C to be prompt.
_TOKENS_PER_THREAD = 2048

# Models share a pool and take turns, so that one's spinning threads never slow another's.
_pools: WeakValueDictionary[tuple[int, ...], _native.ThreadPool] = WeakValueDictionary()


class CpuBackend(Backend):
    def __init__(
        self,
        precision: str = "auto",
        threads: int | None = None,
        kernels: _native.Kernels | None = None,
    ) -> None:
        self.device = "cpu"
        self.precision = find_cpu().choose_precision(precision)
        self._kernels = kernels or _native.usable_kernels()[0]
        self._threads = threads or topology.default_threads()
        if self._threads > MAX_THREADS:
            raise DeviceError(f"the cpu runs at most {MAX_THREADS} threads, not {threads}")

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        native = _native.Lane(self._kernels, _pool(self._threads), program.max_length)
        try:
            lower(program, self._types(), native)
        except MemoryError:
            raise DeviceError(
                "there is not enough memory for the model; try int8, or fewer threads"
            ) from None
        return _CpuLane(program, max_tokens or _TOKENS_PER_THREAD * self._threads, native)

    def _types(self) -> Types:
        if self.precision == "int8":
            return Types(Type.I8, Type.BF16 if self._kernels.native_bf16 else Type.F32)
        both = Type.BF16 if self.precision == "bf16" else Type.F32
        return Types(both, both)


class _CpuLane(Lane):
    def __init__(self, program: Program, max_tokens: int, native: _native.Lane) -> None:
        super().__init__(program, max_tokens, max_sequences=max_tokens)
        self._native = native

    def _forward(self, batch: Batch) -> Floats:
        try:
            return self._native.run(batch.tokens, batch.offsets, batch.pool_from)
        except RuntimeError as error:
            raise DeviceError(f"cannot start the cpu's threads ({error}); use fewer") from error

    def _release(self) -> None:
        del self._native


def _pool(threads: int) -> _native.ThreadPool:
    # A pool that takes only some of the CPUs is left unpinned: otherwise every process on the
    # machine would pick the same ones.
    cpus = topology.allowed_cpus()
    pinned = cpus if threads == len(cpus) else []
    return _pools.setdefault((threads, *pinned), _native.ThreadPool(threads, pinned))
