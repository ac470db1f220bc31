"""The little that we need straight from NVIDIA's driver, which takes no import of PyTorch.

The driver numbers devices as PyTorch will, CUDA_VISIBLE_DEVICES included.
"""

import ctypes
from dataclasses import dataclass

from crosslane.errors import DeviceError

LIBRARY = "libcuda.so.1"

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NO_DEVICE = 100
_NON_BLOCKING = 1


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

    def create_stream(self, index: int) -> int:
        """A new stream in the device's primary context, which is the one that PyTorch uses."""
        context, stream = ctypes.c_void_p(), ctypes.c_void_p()
        device = self._integer("cuDeviceGet", index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(context))
        assert stream.value is not None
        return stream.value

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

    def _text(self, function: str, device: int) -> str:
        result = ctypes.create_string_buffer(256)
        self._call(function, result, len(result), device)
        return result.value.decode(errors="replace")

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status == _NO_DEVICE:
            raise DeviceError("the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES")
        if status:
            message = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(message))
            cause = (message.value or b"unknown error").decode(errors="replace")
            raise DeviceError(f"the NVIDIA driver failed in {function}: {cause} ({status})")
