"""Opens an output of any format."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from crosslane.errors import OutputError
from crosslane.jobs.reading import Source
from crosslane.jobs.results import Results
from crosslane.jobs.writing.destination import open_destination, reporting
from crosslane.jobs.writing.encoders import Encoder, JsonLinesEncoder, NpyEncoder

__all__ = ["Sink", "check_format", "choose_encoder", "open_sink"]


@dataclass(frozen=True)
class Sink:
    """An open output. It must be given at least one block, which may be empty."""

    path: Path | None
    encoder: Encoder

    def write(self, results: Results, first_row: int, ids: Sequence[Any] | None) -> None:
        with reporting(self.path):
            self.encoder.write(results, first_row, ids)


@contextmanager
def open_sink(path: Path | None, source: Source, *, chunked: bool = False) -> Iterator[Sink]:
    """No path means JSON Lines on standard output. A file appears only if the block succeeds."""
    check_format(path, source, chunked)
    with open_destination(path, source.file) as file:
        with reporting(path):
            encoder = choose_encoder(path, file, source)
        with closing(encoder):
            yield Sink(path, encoder)
            with reporting(path):
                encoder.finish()


def check_format(path: Path | None, source: Source, chunked: bool) -> None:
    suffix = _suffix(path)
    if suffix not in (".npy", ".jsonl", ".parquet"):
        raise OutputError(f"cannot write {path}: end its name in .npy, .jsonl or .parquet")
    if suffix == ".npy" and (source.has_ids or chunked):
        lost = "which text each chunk comes from" if chunked else "the ids"
        raise OutputError(
            f"cannot write {path}: an .npy cannot hold {lost}; use .parquet or .jsonl"
        )


def choose_encoder(
    path: Path | None, file: BinaryIO, source: Source, footers: BinaryIO | None = None
) -> Encoder:
    """It goes on from what `file` holds. Parquet also needs the `footers` of that."""
    if _suffix(path) == ".parquet":
        from crosslane.jobs.writing.parquet import ParquetEncoder  # pyarrow is slow to import

        return ParquetEncoder(file, source.id_type, footers)
    return NpyEncoder(file) if _suffix(path) == ".npy" else JsonLinesEncoder(file)


def _suffix(path: Path | None) -> str:
    return path.suffix.lower() if path else ".jsonl"
