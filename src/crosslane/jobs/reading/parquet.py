"""Parquet, a few pages at a time, however large its row groups are."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, repeat
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from crosslane.errors import InputError
from crosslane.jobs.reading.source import Bad, Origin, ReadOptions, Record, Source
from crosslane.jobs.reading.stream import Stream

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 18
_FAULTS = (pa.ArrowException, OSError, ValueError)


@contextmanager
def open_parquet(stream: Stream, options: ReadOptions, origin: Origin) -> Iterator[Source]:
    origin.unit = "row"
    with _seekable(stream, origin) as file:
        try:
            table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            schema = table.schema_arrow
        except _FAULTS as error:
            raise origin.error(
                None,
                "it is not a whole Parquet file; copy it again if it was cut off, "
                "or give the right --format",
            ) from error

        text = schema.field(origin.find_column(schema.names, options.text_column, "--column", None))
        if _value_type(text) not in (pa.string(), pa.large_string(), pa.string_view(), pa.binary()):
            raise origin.error(
                None, f"column {text.name!r} holds {text.type}, not text; choose another --column"
            )
        ids = None
        if options.id_column is not None:
            ids = schema.field(
                origin.find_column(schema.names, options.id_column, "--id-column", None)
            )
        rows = _Rows(table, text.name, None if ids is None else ids.name, origin)
        id_type = None if ids is None else _value_type(ids)
        yield Source(origin, iter(rows), rows.fraction_read, id_type=id_type)


class _Rows:
    def __init__(self, table: Any, text_name: str, id_name: str | None, origin: Origin) -> None:
        self._table = table
        self._text_name = text_name
        self._id_name = id_name
        self._origin = origin
        self._done = 0

    def fraction_read(self) -> float:
        return self._done / max(int(self._table.metadata.num_rows), 1)

    def __iter__(self) -> Iterator[Record]:
        names = [name for name in {self._text_name, self._id_name} if name is not None]
        try:
            for batch in self._table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                texts = batch[self._text_name]
                if _value_type(texts) == pa.binary():  # as older writers store strings
                    texts = texts.cast(pa.string())
                ids = self._ids(batch)
                yield from zip((t or "" for t in texts.to_pylist()), ids, count(self._done + 1))
                self._done += len(batch)
        except InputError:
            raise
        except _FAULTS as error:
            raise self._origin.error(
                self._done + 1,
                f"the rows from here on cannot be read ({str(error).strip()}); export it again",
            ) from error

    def _ids(self, batch: Any) -> Iterable[Any]:
        if self._id_name is None:
            return repeat(None)
        column = batch[self._id_name]
        try:
            return list(column.to_pylist())
        except (OverflowError, ValueError):
            return [self._id(value, row) for row, value in enumerate(column, self._done + 1)]

    def _id(self, value: Any, row: int) -> Any:
        try:
            return value.as_py()
        except (OverflowError, ValueError) as error:
            if isinstance(error, OverflowError):
                cause = "is out of the range of Python's dates and times"
            elif "[ns" in str(value.type):
                cause = "is finer than a microsecond"
            else:
                cause = f"cannot be read ({error})"
            cause = (
                f"the id, a {value.type}, {cause}; store the ids as strings or integers, "
                "or choose another --id-column"
            )
            if self._origin.rejecting:
                return Bad(cause)
            raise self._origin.error(row, cause) from error


def _value_type(column: Any) -> Any:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


@contextmanager
def _seekable(stream: Stream, origin: Origin) -> Iterator[IO[bytes]]:
    """Parquet's index is at its end, so a pipe is first copied to a file with no name."""
    if stream.file.seekable():
        yield stream.file
        return
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            shutil.copyfileobj(stream, copy)
        except OSError as error:
            raise origin.error(
                None, f"it cannot be copied to TMPDIR ({error.strerror}); name the file instead"
            ) from error
        yield copy
