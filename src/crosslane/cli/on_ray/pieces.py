"""The input: Parquet files, cut into pieces that an engine can read for itself."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from crosslane.errors import InputError
from crosslane.jobs.reading import Format, ReadOptions
from crosslane.jobs.reading.folder import list_files
from crosslane.jobs.reading.source import Origin

# Enough pieces for the engines to end together, and each large enough to repay a task and a file.
_PIECES_PER_ENGINE = 16
_FEWEST_ROWS = 64
_MOST_ROWS = 1 << 15
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 18
_FAULTS = (pa.ArrowException, OSError, ValueError)
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.null())


@dataclass(frozen=True)
class File:
    name: str  # as the user knows it
    path: Path  # absolute
    label: str | None  # for the `file` column, if the input is a folder
    rows: int
    text_column: str
    id_column: str | None
    id_type: Any
    version: tuple[int, int]

    def error(self, row: int | None, message: str) -> InputError:
        """`row` counts from 0, and the message from 1, as the plain command's do."""
        return Origin(self.name, "row").error(None if row is None else row + 1, message)


@dataclass(frozen=True)
class Piece:
    number: int
    file: File
    start: int  # in its file
    stop: int
    first_row: int  # in the whole input


@dataclass(frozen=True)
class Corpus:
    files: list[File]

    @classmethod
    def find(cls, path: Path, options: ReadOptions) -> Self:
        plain = ReadOptions(options.column, options.id_column, options.format and Format.PARQUET)
        if options != plain:
            raise InputError(
                "--ray reads only Parquet; convert the input, "
                "and leave out the options for other formats"
            )
        paths = list_files(path) if path.is_dir() else [path]
        files = [_describe(each, path, options) for each in paths]
        if not files:
            raise InputError(f"{path} holds no files; name a folder of Parquet files")
        for file in files:
            if file.id_type != files[0].id_type:
                raise file.error(
                    None,
                    f"its ids are {file.id_type}, but those of {files[0].name} are "
                    f"{files[0].id_type}; give the ids one type",
                )
        return cls(files)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def id_type(self) -> Any:
        return self.files[0].id_type

    def cut(self, engines: int) -> list[Piece]:
        """An empty input has one piece, which gives the output its columns."""
        size = min(max(self.rows // (engines * _PIECES_PER_ENGINE), _FEWEST_ROWS), _MOST_ROWS)
        pieces: list[Piece] = []
        before = 0
        for file in self.files:
            count = -(-file.rows // size)
            for i in range(count):
                start, stop = i * file.rows // count, (i + 1) * file.rows // count
                pieces.append(Piece(len(pieces), file, start, stop, before + start))
            before += file.rows
        return pieces or [Piece(0, self.files[0], 0, 0, 0)]

    def check_unchanged(self) -> None:
        for file in self.files:
            if not file.path.exists() or _version(file.path) != file.version:
                raise file.error(None, "it changed during the job; run the job again")


class Reader:
    """Keeps its place between pieces, since a row group can only be read from its start."""

    def __init__(self) -> None:
        self._file: File | None = None
        self._batches: Iterator[Any] = iter(())
        self._held: Any = ()  # the rows from `_at` on, that are already decoded
        self._at = self._group_end = 0

    def read(self, piece: Piece) -> Iterator[Any]:
        """The piece's rows, as record batches."""
        row = piece.start
        try:
            while row < piece.stop:
                if piece.file != self._file:
                    self._open(piece.file)
                if not self._at <= row < self._group_end:
                    self._start_group(piece.file, row)
                while self._at + len(self._held) <= row:
                    self._at += len(self._held)
                    self._held = next(self._batches)
                batch = self._held.slice(row - self._at, piece.stop - row)
                yield batch
                row += len(batch)
        except (*_FAULTS, StopIteration) as error:
            self._file = None
            raise piece.file.error(
                row,
                f"the rows from here on cannot be read ({str(error).strip()}); "
                "see that the file is whole, and that every node has it at this path",
            ) from error

    def _open(self, file: File) -> None:
        self._table = pq.ParquetFile(file.path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        index = self._table.metadata
        if index.num_rows != file.rows:
            raise ValueError(f"a node finds {index.num_rows:,} rows, not {file.rows:,}")
        sizes = (index.row_group(i).num_rows for i in range(index.num_row_groups))
        self._file, self._edges, self._group_end = file, [0, *accumulate(sizes)], 0

    def _start_group(self, file: File, row: int) -> None:
        group = bisect_right(self._edges, row) - 1
        names = [name for name in {file.text_column, file.id_column} if name is not None]
        self._batches = self._table.iter_batches(_BATCH_ROWS, [group], names, use_threads=False)
        self._held, self._at, self._group_end = (), self._edges[group], self._edges[group + 1]


def _describe(path: Path, input_: Path, options: ReadOptions) -> File:
    origin = Origin(str(path), "row")
    if not path.is_file():
        raise origin.error(None, "there is no such file or folder; check its name")
    try:
        version = _version(path)
        with pq.ParquetFile(path) as table:
            schema, rows = table.schema_arrow, table.metadata.num_rows
    except PermissionError as error:
        raise origin.error(None, "it cannot be read; check its permissions") from error
    except _FAULTS as error:
        raise origin.error(
            None, "it is not a whole Parquet file, and --ray reads nothing else; convert or move it"
        ) from error
    text = schema.field(origin.find_column(schema.names, options.text_column, "--column", None))
    if _value_type(text) not in _TEXT_TYPES:
        raise origin.error(
            None, f"column {text.name!r} holds {text.type}, not text; choose another --column"
        )
    id_name = id_type = None
    if options.id_column is not None:
        ids = schema.field(origin.find_column(schema.names, options.id_column, "--id-column", None))
        id_name, id_type = ids.name, _value_type(ids)
    within = os.fsencode(path.relative_to(input_)).decode(errors="backslashreplace")
    label = None if path == input_ else within
    return File(str(path), path.resolve(), label, rows, text.name, id_name, id_type, version)


def _value_type(field: Any) -> Any:
    return field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
