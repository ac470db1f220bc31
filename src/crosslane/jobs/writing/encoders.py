"""The seam for output formats, and the two that need no Arrow: .npy and JSON Lines."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import orjson

from crosslane.engine.scores import best
from crosslane.jobs.results import Results
from crosslane.program import Floats


class Encoder(ABC):
    """Writes one format to an open file. It is given at least one block, which may be empty."""

    @abstractmethod
    def write(self, results: Results, first_row: int, ids: Sequence[Any] | None) -> None:
        """`ids` has one entry per record of the block. A TextError counts records likewise."""

    def settle(self) -> None:  # noqa: B027
        """Write out what is held, so that a new encoder could go on from the end of the file."""

    def finish(self) -> None:  # noqa: B027
        """Complete the file."""

    def close(self) -> None:  # noqa: B027
        """Let go of the file, whether it is complete or not."""


class NpyEncoder(Encoder):
    """NumPy leaves room in a header for the row count to grow, so it is rewritten in place."""

    def __init__(self, file: BinaryIO) -> None:
        self._found = file.seek(0, io.SEEK_END)  # a pipe fails now, not at the end
        self._file = file
        self._rows = 0
        self._row_shape: tuple[int, ...] | None = None

    def write(self, results: Results, first_row: int, ids: Sequence[Any] | None) -> None:
        if self._row_shape is None:
            self._row_shape = results.values.shape[1:]
            self._write_header()
            if self._found:
                row_bytes = 4 * int(np.prod(self._row_shape))
                self._rows = (self._found - self._file.tell()) // row_bytes
                self._file.seek(self._found)
        self._file.write(np.ascontiguousarray(results.values, "<f4").reshape(-1).data)
        self._rows += len(results.values)

    def finish(self) -> None:
        self._write_header()

    def _write_header(self) -> None:
        shape = (self._rows, *(self._row_shape or ()))
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)


class JsonLinesEncoder(Encoder):
    """A number gets the fewest digits that read back as the same float32."""

    def __init__(self, file: BinaryIO, top_k: int | None = None) -> None:
        self._file, self._top_k = file, top_k

    def write(self, results: Results, first_row: int, ids: Sequence[Any] | None) -> None:
        index = results.index.tolist()
        values = np.ascontiguousarray(results.values)
        columns: dict[str, Any] = {"row": [first_row + i for i in index]}
        if ids is not None:
            columns["id"] = [_as_json(ids[i]) for i in index]
        if results.files is not None:
            columns["file"] = [results.files[i] for i in index]
        columns |= results.spans
        if results.labels:
            columns["label"] = results.best_labels()
            columns[results.name] = (self._labelled(results.labels, row) for row in values)
        else:
            columns[results.name] = values
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        for row in zip(*columns.values(), strict=True):
            self._file.write(orjson.dumps(dict(zip(columns, row, strict=True)), option=options))
        self._file.flush()

    def _labelled(self, labels: Sequence[str], row: Floats) -> dict[str, Any]:
        if self._top_k is None:
            return dict(zip(labels, row, strict=True))
        return {labels[column]: row[column] for column in best(row, self._top_k).tolist()}


def _as_json(id_: Any) -> orjson.Fragment:
    try:
        return orjson.Fragment(orjson.dumps(id_, default=as_text))
    except TypeError:  # an integer beyond 64 bits, or half of a surrogate pair
        return orjson.Fragment(json.dumps(id_, default=as_text))


def as_text(value: Any) -> str:
    """Parquet has types that JSON lacks, such as decimals and bytes."""
    return value.hex() if isinstance(value, bytes) else str(value)
