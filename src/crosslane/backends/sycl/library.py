"""The library that `make sycl` builds, through its C interface: native/sycl/library.cpp."""

import ctypes
import os
import sys
from ctypes import Structure, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from crosslane.errors import DeviceError

PATH = Path(sys.prefix, "lib", "crosslane-sycl", "libcrosslane_sycl.so")
HOW_TO_GET = f"in crosslane's source folder, run `make sycl INTO={sys.prefix}`"

_VERSION = 3
_OUT_OF_MEMORY = -2


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int32) for name in ("width", "is_half", "rows", "pixels")),
    )


class Argument(Structure):
    _fields_ = (("name", c_char_p), ("number", c_double), ("tensor", Tensor))


class Traits(Structure):
    _fields_ = (("index", c_int32), ("is_cpu", c_int32), ("local_bytes", c_size_t))


class Request(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("tokens", "sequences", "picks", "longest")),
        *((name, c_int32) for name in ("page_columns", "pool_from")),
        *((name, c_void_p) for name in ("ids", "types", "positions", "offsets", "pages", "picked")),
        ("input", c_void_p),
        ("input_bytes", c_size_t),
        ("out", c_void_p),
        ("out_bytes", c_size_t),
        ("next", c_size_t),
        ("started", c_double),
        ("ended", c_double),
    )


class Library:
    def __init__(self) -> None:
        if not PATH.exists():
            raise DeviceError(f"the SYCL back end is not installed; {HOW_TO_GET}")
        try:
            self._functions = ctypes.CDLL(str(PATH))
        except OSError as error:
            raise DeviceError(f"its library does not load ({error}); {HOW_TO_GET}") from None
        if self._functions.crosslane_version() != _VERSION:
            raise DeviceError(f"its library is of another version of crosslane; {HOW_TO_GET}")
        self._functions.crosslane_text.restype = c_char_p
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """The runtime's threads do not survive a fork, and a call would wait for them for ever."""
        return self._process != os.getpid()

    def call(self, device: str, name: str, *arguments: object) -> int:
        """Every int is a size or an address."""
        if self.is_inherited:
            raise DeviceError(
                f"{device} cannot be used in a process that was forked after SYCL had started; "
                "use multiprocessing's spawn method, or load the model after the fork"
            )
        function = getattr(self._functions, f"crosslane_{name}")
        function.restype = c_int64
        result: int = function(*(c_void_p(a) if isinstance(a, int) else a for a in arguments))
        if result == _OUT_OF_MEMORY:
            raise DeviceError(f"{device} is out of memory; free some, or use a smaller model")
        if result < 0:
            raise DeviceError(f"{device} failed: {self.text()}")
        return result

    def text(self) -> str:
        return str(self._functions.crosslane_text().decode(errors="replace"))


load = cache(Library)
