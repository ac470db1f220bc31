"""Tensors by name, from one safetensors file or from shards."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from crosslane.checkpoints.folder import Folder, inner_path
from crosslane.checkpoints.settings import Settings
from crosslane.errors import CheckpointError
from crosslane.program import Floats


class Weights:
    def __init__(self, folder: Folder) -> None:
        self._source, paths = _find_files(folder)
        self._checksums: dict[str, bytes] = {}
        self._tensors: dict[str, tuple[Path, Any, str]] = {}
        for path in paths:
            file = _open(path)
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                self._tensors[_modern_name(stored)] = (path, file, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> Floats:
        """A copy of the tensor in fp32. It must have the shape that the config implies."""
        if name not in self._tensors:
            raise CheckpointError(
                f"{self._source} has no tensor {name}; "
                "check that the weights and config.json come from the same model"
            )
        path, file, stored = self._tensors[name]
        header = file.get_slice(stored)
        if tuple(header.get_shape()) != shape:
            raise CheckpointError(
                f"{path}: {stored} has shape {header.get_shape()}, but the config implies "
                f"{list(shape)}; check that the weights and config.json come from the same model"
            )
        if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise CheckpointError(
                f"{path}: {stored} is stored as {header.get_dtype()}; "
                "use the model's fp32, fp16 or bf16 weights"
            )
        if header.get_dtype() == "BF16":
            import_module("ml_dtypes")  # gives NumPy the type
        tensor = np.asarray(file.get_tensor(stored), np.float32)
        # A true hash would slow every start. The sums see a change in any value, such as one
        # word's row, and the spread sees a change of order.
        sums = tensor.view(np.uint32).sum(axis=-1, dtype=np.uint32)
        spread = tensor.reshape(-1)[:: tensor.size // 1024 | 1]
        self._checksums[name] = sums.tobytes() + spread.tobytes()
        return tensor

    def checksums(self) -> bytes:
        """Of each tensor that has been read. Stored work depends on how they are made."""
        return b"".join(values for _, values in sorted(self._checksums.items()))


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


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or is not a safetensors file ({error}); delete it and download "
            "it again (in a git clone, with `git lfs pull`)"
        ) from error
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}; check the file") from error


def _modern_name(name: str) -> str:
    """Checkpoints that began in TensorFlow call a norm's parameters gamma and beta."""
    module, dot, last = name.rpartition(".")
    return module + dot + {"gamma": "weight", "beta": "bias"}.get(last, last)
