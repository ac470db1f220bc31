"""An open GGUF file.

It is read, not mapped: mapped pages would count as our memory beside their packed copy, and would
end the process with SIGBUS if the file shrank.
"""

import math
import os
import reprlib
import weakref
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from crosslane.checkpoints.gguf.header import LENGTH, Array, Damage, Tensor, read_header
from crosslane.errors import CheckpointError

T = TypeVar("T")


class File:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._stream = path.open("rb")
            weakref.finalize(self, self._stream.close)
            self._stamp = self._take_stamp()
            self.values, self.tensors = read_header(self._stream, self._stamp[0])
        except OSError as error:
            raise self._unreadable(error) from error
        except Damage as error:
            raise CheckpointError(f"{path} {error}; download or convert it again") from error
        if self.get("split.count", 1) > 1:
            raise CheckpointError(
                f"{path} is one of {self.values['split.count']} parts, and split files are not "
                "supported; join them with `llama-gguf-split --merge`"
            )

    def get(self, key: str, default: T) -> T:
        """The value, which must be of the default's type."""
        return self.require(key, type(default)) if key in self.values else default

    def require(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise self.damaged(f"{key} is missing")
        if type(value := self.values[key]) is not kind:
            raise self.damaged(f"{key} is {reprlib.repr(value)}, which is of the wrong type")
        return value

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        value: Any = self.require(key, kind) if default is None else self.get(key, default)
        if not 0 < value < math.inf:
            raise self.damaged(f"{key} is {value}")
        return value  # type: ignore[no-any-return]

    def numbers(self, key: str, count: int) -> NDArray[Any]:
        array = self.require(key, Array)
        if array.item is None or array.count != count:
            raise self.damaged(f"{key} is not a list of {count} numbers")
        return self.read(array.start, array.stop).view(array.item)

    def strings(self, key: str) -> list[str]:
        array = self.require(key, Array)
        if array.item is not None:
            raise self.damaged(f"{key} is not a list of strings")
        data, unpack = self.read(array.start, array.stop).tobytes(), LENGTH.unpack_from
        strings, stop = [], 0
        try:
            for _ in range(array.count):
                start = stop + 8
                stop = start + unpack(data, stop)[0]
                strings.append(data[start:stop].decode())
        except UnicodeDecodeError as error:
            raise self.damaged(f"item {len(strings)} of {key} is not UTF-8") from error
        return strings

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise self.damaged(f"the tensor {name} is missing")
        return self.tensors[name]

    def rows(self, tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        size = tensor.row_bytes
        return self.read(tensor.start + start * size, tensor.start + stop * size).reshape(-1, size)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        data = np.empty(stop - start, np.uint8)
        rest = data.data
        try:
            while rest and (done := os.preadv(self._stream.fileno(), [rest], stop - len(rest))):
                rest = rest[done:]
            changed = rest or self._take_stamp() != self._stamp
        except OSError as error:
            raise self._unreadable(error) from error
        if changed:
            raise CheckpointError(f"{self.path} was changed while in use; load the model again")
        return data

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}; download or convert it again")

    def unsupported(self, what: str, supported: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {what} is not supported; use {supported}")

    def _take_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"cannot read {self.path}: {error.strerror}; check the file")
