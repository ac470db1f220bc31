"""Tensors by name, from one safetensors file or from shards."""

import json
import os
import weakref
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from crosslane.checkpoints.folder import Folder, inner_path
from crosslane.checkpoints.settings import Settings
from crosslane.errors import CheckpointError
from crosslane.program import Floats, Format, Slab, Stored

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_SUMMED_AT_ONCE = 2**20  # weights


class Weights:
    def __init__(self, folder: Folder) -> None:
        self._source, paths = _find_files(folder)
        self._checksums: dict[str, bytes] = {}
        self._matrices: dict[str, Slab] = {}
        self._tensors: dict[str, tuple[_File, str]] = {}
        for file in map(_File, paths):
            for stored in file.tensors.keys():  # noqa: SIM118 (not a dict)
                self._tensors[_modern_name(stored)] = (file, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> Floats:
        """A copy of the tensor in fp32. It must have the shape that the config implies."""
        file, stored, kind = self._find(name, shape)
        if kind == "BF16":
            import_module("ml_dtypes")  # gives NumPy the type
        tensor = np.asarray(file.tensors.get_tensor(stored), np.float32)
        self._checksums[name] = _checksum([tensor], tensor.size)
        return tensor

    def matrix(self, name: str, rows: int, width: int) -> Stored:
        """Like `read`, but the rows stay in the file until they are asked for."""
        file, stored, kind = self._find(name, (rows, width))
        slab = Slab(Format.F32, rows, width, partial(file.rows, stored, kind, width))
        return Stored((self._matrices.setdefault(name, slab),))

    def checksums(self) -> bytes:
        """Of each tensor that has been asked for. Stored work depends on how they are made."""
        for name in self._matrices.keys() - self._checksums.keys():
            slab = self._matrices[name]
            step = _SUMMED_AT_ONCE // slab.width + 1
            pieces = (slab.read(at, min(at + step, slab.rows)) for at in range(0, slab.rows, step))
            self._checksums[name] = _checksum(pieces, slab.rows * slab.width)
        return b"".join(values for _, values in sorted(self._checksums.items()))

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple["_File", str, str]:
        """The tensor's file, its name there, and its type."""
        if name not in self._tensors:
            raise CheckpointError(
                f"{self._source} has no tensor {name}; "
                "check that the weights and config.json come from the same model"
            )
        file, stored = self._tensors[name]
        header = file.tensors.get_slice(stored)
        if tuple(header.get_shape()) != shape:
            raise CheckpointError(
                f"{file.path}: {stored} has shape {header.get_shape()}, but the config implies "
                f"{list(shape)}; check that the weights and config.json come from the same model"
            )
        if header.get_dtype() not in _TYPES:
            raise CheckpointError(
                f"{file.path}: {stored} is stored as {header.get_dtype()}; "
                "use the model's fp32, fp16 or bf16 weights"
            )
        return file, stored, header.get_dtype()


class _File:
    """Rows are read, not mapped: mapped ones would count as our memory beside their packed copy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.tensors: Any = safe_open(path, "numpy")  # it checks the header against the file
            self._descriptor = os.open(path, os.O_RDONLY)
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} is cut off or is not a safetensors file ({error}); delete it and download "
                "it again (in a git clone, with `git lfs pull`)"
            ) from error
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error}; check the file") from error
        weakref.finalize(self, os.close, self._descriptor)
        length = int(self._read(0, 1, "<u8")[0])
        self._header, self._data = json.loads(self._read(8, length, "u1").tobytes()), 8 + length

    def rows(self, stored: str, kind: str, width: int, start: int, stop: int) -> Floats:
        first = self._data + self._header[stored]["data_offsets"][0]
        first += start * width * np.dtype(_TYPES[kind]).itemsize
        rows = self._read(first, (stop - start) * width, _TYPES[kind]).reshape(-1, width)
        if kind == "BF16":  # the upper half of a float32
            rows = np.left_shift(rows, 16, dtype=np.uint32).view(np.float32)
        return np.asarray(rows, np.float32)

    def _read(self, offset: int, count: int, type_: str) -> NDArray[Any]:
        array = np.empty(count, type_)
        rest = array.data.cast("B")
        while rest:
            try:
                done = os.preadv(self._descriptor, [rest], offset)
            except OSError as error:
                raise CheckpointError(
                    f"cannot read {self.path}: {error.strerror}; check the file"
                ) from error
            if not done:
                raise CheckpointError(f"{self.path} was cut off while in use; load the model again")
            rest, offset = rest[done:], offset + done
        return array


def _checksum(pieces: Iterable[Floats], size: int) -> bytes:
    """Of a tensor that comes in whole rows. A true hash would slow every start.

    The sums see a change in any value, such as one word's row, and the spread sees a change of
    order.
    """
    sums, spread, stride, seen = [], [], size // 1024 | 1, 0
    for piece in pieces:
        sums.append(piece.view(np.uint32).sum(axis=-1, dtype=np.uint32).tobytes())
        spread.append(piece.reshape(-1)[-seen % stride :: stride].tobytes())
        seen += piece.size
    return b"".join(sums + spread)


def _find_files(folder: Folder) -> tuple[Path, list[Path]]:
    """The file that lists the tensors, and the files that hold them."""
    if path := folder.find("model.safetensors"):
        return path, [path]
    if index := folder.find("model.safetensors.index.json"):
        shards = Settings.read(index).section("weight_map")
        names = {inner_path(shards.require(tensor, str), index) for tensor in shards.values}
        return index, [folder.require(name) for name in sorted(names)]
    folder.refuse_uncached("model.safetensors", "model.safetensors.index.json")
    raise CheckpointError(
        f"{folder.name} has no model.safetensors; pickled weights such as pytorch_model.bin can "
        "run code and are never read, so save the model again as safetensors"
    )


def _modern_name(name: str) -> str:
    """Checkpoints that began in TensorFlow call a norm's parameters gamma and beta."""
    module, dot, last = name.rpartition(".")
    return module + dot + {"gamma": "weight", "beta": "bias"}.get(last, last)
