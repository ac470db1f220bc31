"""NVIDIA's runtime, which is its driver."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager

from crosslane.backends.cuda.runtime import NON_BLOCKING, URGENT, Card, Runtime
from crosslane.errors import DeviceError

LIBRARY = "libcuda.so.1"

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_OLDEST = (8, 0)  # that Triton supports
_OLDEST_WITH_FP8 = (8, 9)
_PORTABLE_AND_MAPPED = 3
_SM_RESOURCE, _GREEN_DEFAULT_STREAM = 1, 1
_WAIT_32, _WRITE_32, _EQUAL = 1, 2, 1
_MOST_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

# A CUdevResource, and where it counts its SMs.
_Resource, _SM_COUNT = ctypes.c_uint32 * 36, 24
# A CUstreamBatchMemOpParams: its kind, an address, a value, flags and padding.
MemoryOp = tuple[int, int, int, int]
_MemoryOp = ctypes.c_uint64 * 6


def write(address: int, value: int) -> MemoryOp:
    return _WRITE_32, address, value, 0


def wait_for(address: int, value: int) -> MemoryOp:
    return _WAIT_32, address, value, _EQUAL


class Driver(Runtime):
    _NAME, _NO_GPU, _ERROR_STRING = "the NVIDIA driver", "CUDA_VISIBLE_DEVICES", "cuGetErrorString"
    _CAPTURE = "cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphDestroy"

    def __init__(self) -> None:
        try:
            super().__init__(LIBRARY)
        except OSError:
            raise DeviceError(f"no NVIDIA driver is installed ({LIBRARY} was not found)") from None
        self._call("cuInit", 0)

    def cuda_major(self) -> int:
        """The newest major version of CUDA that this driver runs."""
        return self._integer("cuDriverGetVersion") // 1000

    def cards(self) -> list[Card]:
        count = self._integer("cuDeviceGetCount")
        return [self._card(self._integer("cuDeviceGet", index)) for index in range(count)]

    def uuid(self, index: int) -> bytes:
        result = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", result, self._integer("cuDeviceGet", index))
        return result.raw

    def context(self, index: int) -> int:
        """The device's primary context, which is the one that PyTorch uses."""
        return self._handle("cuDevicePrimaryCtxRetain", self._integer("cuDeviceGet", index))

    def create_stream(self, index: int, urgent: bool = False, partition: int | None = None) -> int:
        flags = NON_BLOCKING, URGENT if urgent else 0
        with self._current(index):
            if partition is None:
                return self._handle("cuStreamCreateWithPriority", *flags)
            return self._handle("cuGreenCtxStreamCreate", ctypes.c_void_p(partition), *flags)

    def partition(self, index: int, reserve: float, reserved: bool = False) -> tuple[int, int]:
        """It is a green context. If `reserved`, it has the SMs that the usual one leaves."""
        device = self._integer("cuDeviceGet", index)
        whole, spared, rest, groups = _Resource(), _Resource(), _Resource(), ctypes.c_uint(1)
        with self._current(index):
            self._call("cuDeviceGetDevResource", device, whole, _SM_RESOURCE)
            count = math.ceil(reserve * whole[_SM_COUNT])
            split = spared, ctypes.byref(groups), whole, rest, 0, count
            self._call("cuDevSmResourceSplitByCount", *split)
            own = spared if reserved else rest
            described = ctypes.c_void_p(self._handle("cuDevResourceGenerateDesc", own, 1))
            green = self._handle("cuGreenCtxCreate", described, device, _GREEN_DEFAULT_STREAM)
        return green, own[_SM_COUNT]

    def share(self, index: int, address: int, size: int) -> int:
        """Let the GPU use some of the host's memory, for good. Returns its address there."""
        host = ctypes.c_void_p(address)
        with self._current(index):
            self._call("cuMemHostRegister_v2", host, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
            return self._handle("cuMemHostGetDevicePointer_v2", host, 0)

    def enqueue(self, stream: int, *ops: MemoryOp) -> None:
        packed = (_MemoryOp * len(ops))(*(_MemoryOp(*op) for op in ops))
        self._call("cuStreamBatchMemOp_v2", ctypes.c_void_p(stream), len(ops), packed, 0)

    def load_kernel(self, index: int, image: bytes, name: str, shared_bytes: int) -> int:
        """For good."""
        with self._current(index):
            module = ctypes.c_void_p(self._handle("cuModuleLoadData", image))
            kernel = self._handle("cuModuleGetFunction", module, name.encode())
            self._call("cuFuncSetAttribute", ctypes.c_void_p(kernel), _MOST_SHARED, shared_bytes)
        return kernel

    def launch_cooperatively(
        self,
        stream: int,
        kernel: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        argument: ctypes.Structure,
    ) -> None:
        """All its blocks run at once, or the driver refuses it."""
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        self._call(
            "cuLaunchCooperativeKernel", ctypes.c_void_p(kernel), blocks, 1, 1, threads, 1, 1,
            shared_bytes, ctypes.c_void_p(stream), arguments,
        )  # fmt: skip

    @contextmanager
    def _current(self, index: int) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", ctypes.c_void_p(self.context(index)))
        try:
            yield
        finally:
            self._handle("cuCtxPopCurrent_v2")

    def _card(self, device: int) -> Card:
        memory = ctypes.c_size_t()
        self._call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        major = self._integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = self._integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        address = self._text("cuDeviceGetPCIBusId", device).lower()
        units, problem = f"Tensor Cores (sm_{major}{minor})" if major >= 7 else "none", None
        if (major, minor) < _OLDEST:
            problem = f"its compute capability is {major}.{minor}; 8.0 (Ampere) or later is needed"
        model, has_fp8 = self._text("cuDeviceGetName", device), (major, minor) >= _OLDEST_WITH_FP8
        return Card(model, units, memory.value, address, problem, has_fp8)
