"""The little that we need straight from a GPU's vendor, which takes no import of PyTorch."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from crosslane.errors import DeviceError

NON_BLOCKING = 1
URGENT = -100  # a stream's priority; the vendor takes the nearest that it has
_NO_DEVICE = 100
_THREAD_LOCAL = 1


@dataclass(frozen=True)
class Card:
    model: str
    matrix_units: str
    memory_bytes: int
    pci_address: str
    problem: str | None = None
    has_fp8: bool = False


class Runtime(ABC):
    """It numbers devices as PyTorch will, CUDA_VISIBLE_DEVICES included."""

    _NAME: str
    _NO_GPU: str  # what to check when it sees none
    _ERROR_STRING: str
    _CAPTURE: tuple[str, str, str]  # the functions that begin one, end it, and free its graph

    def __init__(self, path: str) -> None:
        self.path, self._library = path, ctypes.CDLL(path)

    @abstractmethod
    def cards(self) -> list[Card]: ...

    @abstractmethod
    def uuid(self, index: int) -> bytes:
        """What its gate is named by."""

    @abstractmethod
    def context(self, index: int) -> int:
        """What `_link` knows the device by."""

    @abstractmethod
    def partition(self, index: int, reserve: float) -> tuple[int, int]:
        """One that leaves at least this share of the SMs free, and how many it has itself."""

    @abstractmethod
    def create_stream(
        self, index: int, urgent: bool = False, partition: int | None = None
    ) -> int: ...

    def rehearse(self, launch: Callable[[], object], stream: int) -> None:
        """Capture it and drop the graph. A failure in PyTorch's capture can leave that open."""
        handle, graph = ctypes.c_void_p(stream), ctypes.c_void_p()
        begin, end, destroy = self._CAPTURE
        self._call(begin, handle, _THREAD_LOCAL)
        try:
            launch()
        except BaseException:
            with suppress(DeviceError):  # the launch's own error says more
                self._call(end, handle, ctypes.byref(graph))
            raise
        else:
            self._call(end, handle, ctypes.byref(graph))
        finally:
            if graph:
                self._call(destroy, graph)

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
            raise DeviceError(f"{self._NAME} has no {function}; update it")
        status = getattr(self._library, function)(*arguments)
        if status == _NO_DEVICE:
            raise DeviceError(f"{self._NAME} sees no GPU; check {self._NO_GPU}")
        if status:
            message = ctypes.c_char_p()
            getattr(self._library, self._ERROR_STRING)(status, ctypes.byref(message))
            cause = (message.value or b"unknown error").decode(errors="replace")
            raise DeviceError(f"{self._NAME} failed in {function}: {cause} ({status})")
