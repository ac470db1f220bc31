"""Parquet output, in row groups of a few megabytes."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from crosslane.errors import TextError
from crosslane.jobs.results import Results
from crosslane.jobs.writing.encoders import Encoder
from crosslane.jobs.writing.row_groups import RowGroups

# A row group waits in memory, so these also decide how soon memory levels off.
_GROUP_BYTES = 4 << 20
_GROUP_ROWS = 1 << 15

_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_ID_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


class ParquetEncoder(Encoder):
    def __init__(self, file: BinaryIO, id_type: Any, footers: BinaryIO | None = None) -> None:
        self._groups = RowGroups(file, footers)
        self._id_type = id_type
        self._id_type_is_declared, self._id_type_is_guessed = id_type is not None, False
        if (saved := self._groups.schema) is not None and "id" in saved.names:
            self._id_type = saved.field("id").type
        self._waiting: list[Any] = []
        self._rows = self._bytes = 0

    def write(self, results: Results, first_row: int, ids: Sequence[Any] | None) -> None:
        index = results.index.astype(np.int64)
        columns = {"row": _from_numpy(first_row + index)}
        if ids is not None:
            columns["id"] = self._id_array(ids, index.tolist())
        if results.files is not None:
            columns["file"] = pa.array([results.files[i] for i in index.tolist()], pa.string())
        for name, offsets in results.spans.items():
            columns[name] = _from_numpy(offsets.astype(np.int64))
        if results.labels:
            columns["label"] = pa.array(results.best_labels(), pa.string())
        columns[results.name] = _value_array(results)

        table = pa.table(columns)
        self._waiting.append(table)
        self._rows += len(table)
        self._bytes += table.nbytes
        if self._bytes >= _GROUP_BYTES or self._rows >= _GROUP_ROWS:
            self._write_group()

    def settle(self) -> None:
        if self._rows:
            self._write_group()
        self._groups.end_stretch()

    def finish(self) -> None:
        if self._rows or self._groups.schema is None:
            self._write_group()
        self._groups.finish()

    def close(self) -> None:
        self._groups.close()

    def _write_group(self) -> None:
        table = pa.concat_tables(self._waiting, promote_options="default")
        if "id" in table.column_names and self._id_type is None:
            self._id_type, self._id_type_is_guessed = pa.string(), True
            table = table.set_column(1, "id", table["id"].cast(self._id_type))
        # A large block becomes several groups, as Arrow's scratch memory grows with a group.
        groups = max(self._bytes // _GROUP_BYTES, 1)
        self._groups.write(table, self._rows // groups + 1)
        self._waiting.clear()
        self._rows = self._bytes = 0

    def _id_array(self, ids: Sequence[Any], index: list[int]) -> Any:
        if not self._id_type_is_declared:
            self._infer_id_type(ids)
        column = self._id_type or pa.null()
        if (array := _exactly([ids[i] for i in index], column)) is None:
            # A folder's later file need not have its first one's type.
            misfit = next(i for i in index if _exactly([ids[i]], column) is None)
            raise self._mixed(misfit, type(ids[misfit]).__name__)
        return array

    def _mixed(self, index: int, type_: object) -> TextError:
        why = ", chosen while every id was null" if self._id_type_is_guessed else ""
        return TextError(
            index,
            f"has an id of type {type_} in a column of {self._id_type}{why}; "
            "give the ids one type, or write .jsonl instead",
        )

    def _infer_id_type(self, ids: Sequence[Any]) -> None:
        """JSON ids may differ from line to line, but a Parquet column has one type."""
        for index, id_ in enumerate(ids):
            if id_ is None:
                continue
            type_ = _ID_TYPES.get(type(id_))
            if type_ is None or not _fits(id_):
                raise TextError(index, "has an id that Parquet cannot hold; write .jsonl instead")
            self._id_type = self._id_type or type_
            if type_ is not self._id_type and type_ != self._id_type:
                raise self._mixed(index, type_)


def _exactly(ids: list[Any], type_: Any) -> Any:
    """None if the type would change one, as Arrow makes 2 of 2.5."""
    try:
        array = pa.array(ids, type_)
    except _MISFITS:
        return None
    pairs = zip(array.to_pylist(), ids, strict=True)
    return array if all(a == b or repr(a) == repr(b) for a, b in pairs) else None  # repr, for NaN


def _fits(id_: object) -> bool:
    if isinstance(id_, str):
        return id_.isascii() or not any("\ud800" <= character <= "\udfff" for character in id_)
    return not isinstance(id_, int) or -(2**63) <= id_ < 2**63


def _from_numpy(array: Any) -> Any:
    return pa.array(np.ascontiguousarray(array).reshape(-1))


def _value_array(results: Results) -> Any:
    values = results.values
    if results.labels:
        return pa.StructArray.from_arrays([_from_numpy(c) for c in values.T], list(results.labels))
    if values.ndim == 1:
        return _from_numpy(values)
    return pa.FixedSizeListArray.from_arrays(_from_numpy(values), values.shape[1])
