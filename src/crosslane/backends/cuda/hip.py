"""AMD's runtime, HIP. It must be the very library that PyTorch loads, or no handle is shared."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crosslane.backends.cuda.runtime import NON_BLOCKING, URGENT, Card, Runtime
from crosslane.errors import DeviceError
from crosslane.preemption.amd.naming import gate_uuid

_LIBRARY = "libamdhip64.so"
_MAJORS = (7, 6)
_SUPPORTED = r"gfx(90a|9[45].|1[12]..)"  # by Triton, with matrix units for both 16-bit types
_CHIPLETS = 8  # at most. A mask's bits go round them, and a kernel waits for the poorest.


class Properties(ctypes.Structure):
    """A hipDeviceProp_tR0600."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("", ctypes.c_byte * 32),
        ("totalGlobalMem", ctypes.c_size_t),
        ("", ctypes.c_byte * 12),
        ("warpSize", ctypes.c_int),
        ("", ctypes.c_byte * 76),
        ("multiProcessorCount", ctypes.c_int),
        ("", ctypes.c_byte * 768),
        ("gcnArchName", ctypes.c_char * 256),
        ("", ctypes.c_byte * 56),
    )


class Hip(Runtime):
    _NAME, _ERROR_STRING = "AMD's HIP runtime", "hipDrvGetErrorString"
    _NO_GPU = "HIP_VISIBLE_DEVICES, and that this user may open /dev/kfd and /dev/dri"
    _CAPTURE = "hipStreamBeginCapture", "hipStreamEndCapture", "hipGraphDestroy"

    def __init__(self, torch_folder: Path | None = None, major: int | None = None) -> None:
        """These are of PyTorch's ROCm build, if that is installed."""
        cause = ""
        for path in _paths(torch_folder, major):
            try:
                super().__init__(path)
            except OSError as error:
                cause = cause or str(error)
            else:
                return
        raise DeviceError(f"{self._NAME} cannot be loaded ({cause}); install ROCm")

    def cards(self) -> list[Card]:
        return [self._card(index) for index in range(self._integer("hipGetDeviceCount"))]

    def uuid(self, index: int) -> bytes:
        domain, bus, device, _ = re.split("[:.]", self._text("hipDeviceGetPCIBusId", index))
        return gate_uuid(int(domain, 16), int(bus, 16), int(device, 16))

    def context(self, index: int) -> int:
        """Popping a HIP context does not restore the thread's device, so contexts are not used."""
        return index

    def partition(self, index: int, reserve: float) -> tuple[int, int]:
        """It is a mask of compute units."""
        gpu = self._properties(index)
        if gpu.warpSize != 64:
            raise DeviceError(
                f"reserve is not supported on cuda:{index}, whose compute units work in pairs; "
                "use reserve=None"
            )
        count = gpu.multiProcessorCount - math.ceil(reserve * gpu.multiProcessorCount)
        count -= count % _CHIPLETS
        return (1 << count) - 1, count

    def create_stream(self, index: int, urgent: bool = False, partition: int | None = None) -> int:
        """One with a mask takes no flags, and so has the usual priority."""
        with self._current(index):
            if partition is None:
                flags = NON_BLOCKING, URGENT if urgent else 0
                return self._handle("hipStreamCreateWithPriority", *flags)
            words = -(-self._properties(index).multiProcessorCount // 32)
            mask = (ctypes.c_uint32 * words).from_buffer_copy(
                partition.to_bytes(4 * words, "little")
            )
            return self._handle("hipExtStreamCreateWithCUMask", words, mask)

    @contextmanager
    def _current(self, index: int) -> Iterator[None]:
        before = self._integer("hipGetDevice")
        self._call("hipSetDevice", index)
        try:
            yield
        finally:
            self._call("hipSetDevice", before)

    def _properties(self, index: int) -> Properties:
        result = Properties()
        self._call("hipGetDevicePropertiesR0600", ctypes.byref(result), index)
        return result

    def _card(self, index: int) -> Card:
        gpu = self._properties(index)
        architecture = gpu.gcnArchName.decode(errors="replace").partition(":")[0]
        units, problem = f"Matrix Cores ({architecture})", None
        if not re.fullmatch(_SUPPORTED, architecture):
            units = "none"
            problem = f"it is a {architecture}; an MI200, an RDNA 3 or a later one is needed"
        model = gpu.name.decode(errors="replace") or f"AMD {architecture}"
        address = self._text("hipDeviceGetPCIBusId", index).lower()
        return Card(model, units, gpu.totalGlobalMem, address, problem)


def _paths(torch_folder: Path | None, major: int | None) -> list[str]:
    """PyTorch has its own copy, or one in the package beside it, or uses the system's."""
    if torch_folder is not None:
        for package in (torch_folder, torch_folder.with_name("_rocm_sdk_core")):
            if found := sorted(package.glob(f"lib/{_LIBRARY}*")):
                return [str(found[0])]
    names = [f"{_LIBRARY}.{each}" for each in ([major] if major else _MAJORS)]
    root = os.environ.get("ROCM_PATH", "/opt/rocm")
    return [*names, *(f"{root}/lib/{name}" for name in names)]
