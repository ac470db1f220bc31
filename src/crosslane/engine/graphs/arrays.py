"""From a caller's arrays to a graph's items, and from its rows to the arrays that it gives."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.architectures.graph.imported import Imported
from crosslane.errors import InputError, NumericalError
from crosslane.program import Batch, Floats

Arrays = dict[str, NDArray[np.floating[Any]]]


class NumericalSampleError(NumericalError):
    """The graph gave NaN or infinity for one sample."""

    def __str__(self) -> str:
        return f"sample {self.index} {self.reason}"


class Ports:
    """A graph's inputs and outputs."""

    def __init__(self, name: str, precision: str, imported: Imported) -> None:
        self._name, self._precision = name, precision
        self._shapes, self._sources = imported.inputs, imported.sources
        self._outputs, self._length = imported.outputs, imported.program.max_length
        self._sizes = [math.prod(self._shapes[source.name]) for source in self._sources]
        self.item_size = sum(self._sizes)
        self._columns: dict[str, slice | NDArray[np.intp]] = {}
        for output, places in self._outputs.items():
            columns = places.ravel().astype(np.intp)
            is_run = (np.diff(columns) == 1).all()
            self._columns[output] = slice(columns[0], columns[-1] + 1) if is_run else columns

    def __str__(self) -> str:
        inputs = (f"{name} {_batched(shape)}" for name, shape in self._shapes.items())
        outputs = (f"{name} {_batched(x.shape[1:], len(x))}" for name, x in self._outputs.items())
        return f"{', '.join(inputs)} -> {', '.join(outputs)}"

    def checked(self, inputs: object) -> tuple[Arrays, int]:
        """Also gives the count of samples."""
        if not isinstance(inputs, Mapping) or inputs.keys() != self._shapes.keys():
            given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise InputError(
                f"{self._name} takes a dict with an array for each of {list(self._shapes)}, "
                f"not {given}"
            )
        arrays = {name: self._array(name, inputs[name]) for name in self._shapes}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"the inputs must have as many samples as each other, not {counts}")
        return arrays, next(iter(counts.values()))

    def pack(self, arrays: Arrays, start: int, stop: int) -> Batch:
        """A copy, so a caller whose call has ended may reuse its arrays."""
        items, end = np.empty((stop - start, self.item_size), np.float32), 0
        for source, size in zip(self._sources, self._sizes, strict=True):
            numbers = arrays[source.name][start:stop].reshape(-1, size)
            part, end = items[:, end : end + size], end + size
            with np.errstate(over="ignore"):
                part[:] = numbers if source.order is None else numbers.take(source.order, axis=1)
            if (bad := _first_not_finite(part)) is not None:
                raise InputError(
                    f"sample {start + bad} of the input {source.name!r} holds NaN or infinity, as "
                    "float32; replace them, or leave that sample out"
                )
        return Batch.of_items(items, self._length)

    def empty_outputs(self, count: int) -> dict[str, Floats]:
        try:
            return {
                name: np.empty((count * len(places), *places.shape[1:]), np.float32)
                for name, places in self._outputs.items()
            }
        except (MemoryError, ValueError):
            raise InputError(
                f"the outputs of {count:,} samples do not fit in memory; run fewer at once"
            ) from None

    def deliver(self, rows: Floats, outputs: dict[str, Floats], start: int) -> None:
        if (bad := _first_not_finite(rows)) is not None:
            is_exact = self._precision == "fp32"
            way_out = "check its weights and that sample" if is_exact else "try the precision fp32"
            raise NumericalSampleError(
                start + bad,
                f"gets NaN or infinity from {self._name} in {self._precision}; {way_out}",
            )
        for name, columns in self._columns.items():
            out = outputs[name].reshape(-1, self._outputs[name].size)[start : start + len(rows)]
            out[:] = rows[:, columns] if isinstance(columns, slice) else rows.take(columns, axis=1)

    def _array(self, name: str, given: object) -> NDArray[np.floating[Any]]:
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"the input {name!r} is not an array: {error}") from None
        if array.dtype.kind != "f":
            raise InputError(
                f"the input {name!r} must hold floats, not {array.dtype}; convert it with "
                'astype("float32"), and scale it as the model expects'
            )
        if not array.ndim or array.shape[1:] != self._shapes[name]:
            wanted = _batched(self._shapes[name])
            raise InputError(
                f"the input {name!r} must have the shape {wanted}, not {list(array.shape)}"
            )
        return array


def _batched(shape: tuple[int, ...], rows: int = 1) -> str:
    """Each sample has so many rows on the first axis."""
    first = "batch" if rows == 1 else f"{rows} * batch"
    return f"[{', '.join([first, *map(str, shape)])}]"


def _first_not_finite(rows: Floats) -> int | None:
    finite = np.isfinite(rows)
    return None if finite.all() else int(finite.all(axis=1).argmin())
