"""The little that we need straight from NVIDIA's driver, which takes no import of PyTorch.

The driver numbers devices as PyTorch will, CUDA_VISIBLE_DEVICES included.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from crosslane.errors import DeviceError

LIBRARY = "libcuda.so.1"

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NO_DEVICE = 100
_NON_BLOCKING = 1
_URGENT = -100  # a stream's priority; the driver takes the nearest that it has
_PORTABLE_AND_MAPPED = 3
_SM_RESOURCE, _GREEN_DEFAULT_STREAM = 1, 1
_WAIT_32, _WRITE_32, _EQUAL = 1, 2, 1

# A CUdevResource, and where it counts its SMs.
_Resource, _SM_COUNT = ctypes.c_uint32 * 36, 24
# A CUstreamBatchMemOpParams: its kind, an address, a value, flags and padding.
MemoryOp = tuple[int, int, int, int]
_MemoryOp = ctypes.c_uint64 * 6


def write(address: int, value: int) -> MemoryOp:
    return _WRITE_32, address, value, 0


def wait_for(address: int, value: int) -> MemoryOp:
    return _WAIT_32, address, value, _EQUAL


@dataclass(frozen=True)
class Card:
    model: str
    capability: tuple[int, int]
    memory_bytes: int
    pci_address: str


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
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

    def create_stream(self, index: int, urgent: bool = False, green: int | None = None) -> int:
        flags = _NON_BLOCKING, _URGENT if urgent else 0
        with self._current(index):
            if green is None:
                return self._handle("cuStreamCreateWithPriority", *flags)
            return self._handle("cuGreenCtxStreamCreate", ctypes.c_void_p(green), *flags)

    def green_context(self, index: int, reserve: float) -> tuple[int, int]:
        """One that leaves at least this share of the SMs free, and how many it has itself."""
        device = self._integer("cuDeviceGet", index)
        whole, spared, rest, groups = _Resource(), _Resource(), _Resource(), ctypes.c_uint(1)
        with self._current(index):
            self._call("cuDeviceGetDevResource", device, whole, _SM_RESOURCE)
            count = math.ceil(reserve * whole[_SM_COUNT])
            split = spared, ctypes.byref(groups), whole, rest, 0, count
            self._call("cuDevSmResourceSplitByCount", *split)
            described = ctypes.c_void_p(self._handle("cuDevResourceGenerateDesc", rest, 1))
            green = self._handle("cuGreenCtxCreate", described, device, _GREEN_DEFAULT_STREAM)
        return green, rest[_SM_COUNT]

    def share(self, index: int, address: int, size: int) -> int:
        """Let the GPU use some of the host's memory, for good. Returns its address there."""
        host = ctypes.c_void_p(address)
        with self._current(index):
            self._call("cuMemHostRegister_v2", host, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
            return self._handle("cuMemHostGetDevicePointer_v2", host, 0)

    def enqueue(self, stream: int, *ops: MemoryOp) -> None:
        packed = (_MemoryOp * len(ops))(*(_MemoryOp(*op) for op in ops))
        self._call("cuStreamBatchMemOp_v2", ctypes.c_void_p(stream), len(ops), packed, 0)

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
        return Card(self._text("cuDeviceGetName", device), (major, minor), memory.value, address)

    def _integer(self, function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        self._call(function, ctypes.byref(result), *arguments)
        return result.value

    def _handle(self, function: str, *arguments: object) -> int:
        result = ctypes.c_void_p()
        self._call(function, ctypes.byref(result), *arguments)
        return result.value or 0

    def _text(self, function: str, device: int) -> str:
        result = ctypes.create_string_buffer(256)
        self._call(function, result, len(result), device)
        return result.value.decode(errors="replace")

    def _call(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            raise DeviceError(f"the NVIDIA driver has no {function}; update it")
        status = getattr(self._library, function)(*arguments)
        if status == _NO_DEVICE:
            raise DeviceError("the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES")
        if status:
            message = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(message))
            cause = (message.value or b"unknown error").decode(errors="replace")
            raise DeviceError(f"the NVIDIA driver failed in {function}: {cause} ({status})")
