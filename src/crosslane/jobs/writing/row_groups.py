"""A Parquet file that a later process can add row groups to, with no copy.

    PAR1 | groups of stretch 0 | groups of stretch 1 | ... | one footer for them all

Arrow cannot append, so each stretch has a writer of its own, which is led to count its offsets
from where the file ends. Its footer is put aside, after its length, until the file is finished.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_MAGIC = b"PAR1"
_STRIDE = 1 << 24


class _Switch(io.RawIOBase):
    """Passes bytes on to `target`, or drops them."""

    target: BinaryIO | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self.target.write(data) if self.target else len(data)


class RowGroups:
    def __init__(self, file: BinaryIO, footers: BinaryIO | None) -> None:
        """Both are at their ends."""
        self._file, self._footers = file, footers or io.BytesIO()
        self._switch = _Switch()
        self._writer: Any = None
        first = next(self._stretches(), None)
        self.schema = None if first is None else first.schema.to_arrow_schema()
        self._footers.seek(0, io.SEEK_END)

    def write(self, table: Any, group_rows: int) -> None:
        if self._writer is None:
            self._start(table.schema)
        self._writer.write_table(table, row_group_size=group_rows)

    def end_stretch(self) -> None:
        if self._writer is not None:
            self._switch.target = footer = io.BytesIO()
            self.close(keep=True)
            self._footers.write(footer.tell().to_bytes(8, "little") + footer.getvalue())

    def finish(self) -> None:
        self.end_stretch()
        stretches = self._stretches()
        whole = next(stretches)
        for stretch in stretches:
            whole.append_row_groups(stretch)
        footer = io.BytesIO()
        whole.write_metadata_file(footer)
        self._file.write(footer.getvalue().removeprefix(_MAGIC))

    def close(self, keep: bool = False) -> None:
        writer, self._writer = self._writer, None
        if writer is None:
            return
        if keep:
            writer.close()
            return
        self._switch.target = None
        with suppress(OSError, pa.ArrowException):
            writer.close()
        writer.is_open = False  # or its finalizer tries again, and prints the failure

    def _start(self, schema: Any) -> None:
        is_first = self.schema is None
        self._switch.target = self._file if is_first else None
        sink = pa.PythonFile(self._switch, "w")
        # Vectors hardly compress, and have neither repeats nor a useful least and greatest.
        plain = [name for name in schema.names if name != "embedding"]
        self._writer = pq.ParquetWriter(
            sink,
            schema,
            compression=dict.fromkeys(plain, "snappy"),
            use_dictionary=["label", "file"],
            write_statistics=plain,
            write_page_index=False,  # it would be written with the footer
        )
        if not is_first:
            filler = np.empty(_STRIDE, np.uint8).data  # never touched, so it takes no memory
            while (behind := self._file.tell() - sink.tell()) > 0:
                sink.write(filler[:behind])
        self.schema, self._switch.target = schema, self._file

    def _stretches(self) -> Iterator[Any]:
        self._footers.seek(0)
        while length := int.from_bytes(self._footers.read(8), "little"):
            yield pq.read_metadata(pa.BufferReader(_MAGIC + self._footers.read(length)))
