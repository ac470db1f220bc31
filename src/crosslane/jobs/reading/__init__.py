"""Opens an input of any format as a stream of records."""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from crosslane.jobs.reading.decoding import read_lines
from crosslane.jobs.reading.delimited import read_table
from crosslane.jobs.reading.folder import open_folder
from crosslane.jobs.reading.guessing import guess_format
from crosslane.jobs.reading.images import holds_images, open_images
from crosslane.jobs.reading.layout import SEARCHED_LINES
from crosslane.jobs.reading.lines import read_json_lines, read_text
from crosslane.jobs.reading.source import (
    Bad,
    Format,
    Noun,
    Origin,
    ReadOptions,
    Record,
    Source,
    SourceError,
)
from crosslane.jobs.reading.stream import Stream, open_stream

__all__ = [
    "Bad",
    "Format",
    "Noun",
    "ReadOptions",
    "Record",
    "Source",
    "SourceError",
    "holds_images",
    "open_images",
    "open_input",
    "open_source",
    "source_of",
]

_SUFFIXES = {
    ".csv": Format.CSV,
    ".tsv": Format.TSV,
    ".tab": Format.TSV,
    ".jsonl": Format.JSONL,
    ".ndjson": Format.JSONL,
    ".json": Format.JSONL,
    ".parquet": Format.PARQUET,
}
_READERS = {
    Format.TEXT: read_text,
    Format.CSV: read_table,
    Format.TSV: read_table,
    Format.JSONL: read_json_lines,
}
_PARQUET_START = b"PAR1\x15"


def open_input(
    path: Path | None, options: ReadOptions, rejecting: bool, ours: Collection[Path]
) -> AbstractContextManager[Source]:
    """A file, a pipe or a folder. `ours` are the files that the job writes."""
    if path and os.path.isdir(path):  # noqa: PTH112 (Path's raises for some errors)
        return open_folder(path, lambda file: open_source(file, options, rejecting), ours)
    return open_source(path, options, rejecting)


@contextmanager
def open_source(
    path: Path | None, options: ReadOptions, rejecting: bool = False
) -> Iterator[Source]:
    """No path means standard input. A missing file or column is found at once."""
    origin = Origin(str(path) if path else "standard input", rejecting=rejecting)
    with ExitStack() as stack:
        stream = stack.enter_context(open_stream(path, origin))
        if options.format is None and stream.head.startswith(_PARQUET_START):
            options = replace(options, format=Format.PARQUET)
        elif options.format is None and path:
            options = replace(options, format=_SUFFIXES.get(path.suffix.lower()))
        if options.describes_a_table and options.format not in (None, Format.CSV, Format.TSV):
            raise origin.error(
                None,
                "--delimiter, --header-line and --quoting are for CSV and TSV, "
                f"not {options.format}; leave them out, or give the right --format",
            )

        if options.format is Format.PARQUET:
            from crosslane.jobs.reading.parquet import open_parquet  # pyarrow is slow to import

            source = stack.enter_context(open_parquet(stream, options, origin))
        else:
            source = _open_lines(stream, options, origin)
        first = list(islice(source.records, 1))
        yield replace(
            source,
            records=chain(first, source.records),
            has_ids=options.id_column is not None,
            file=stream.status,
            paths={"": path} if path and stat.S_ISREG(stream.status.st_mode) else {},
        )


def source_of(texts: Sequence[str], name: str) -> Source:
    """Texts that are already in memory."""
    records = ((text, None, number) for number, text in enumerate(texts, 1))
    return Source(Origin(name, unit="number"), records, lambda: None)


def _open_lines(stream: Stream, options: ReadOptions, origin: Origin) -> Source:
    lines = read_lines(stream, options.encoding, origin)
    if options.format is None:
        head = list(islice(lines, SEARCHED_LINES))
        lines = chain(head, lines)
        options = guess_format(head, options, origin)
        if options.format is Format.TEXT:
            origin.decisions.append("Read as plain text, one text a line; see --format.")
        else:
            name = str(options.format).upper()
            origin.decisions.append(f"Read as {name}; see --format.")
            origin.name += f" (taken for {name}; see --format)"
    records = _READERS[options.format or Format.TEXT](lines, options, origin)
    return Source(origin, records, stream.fraction_read, while_waiting=stream.while_waiting)
