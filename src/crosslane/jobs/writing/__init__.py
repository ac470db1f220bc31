"""Chooses an output's format."""

from pathlib import Path
from typing import BinaryIO

from crosslane.errors import OutputError
from crosslane.jobs.reading import Source
from crosslane.jobs.writing.encoders import Encoder, JsonLinesEncoder, NpyEncoder

__all__ = ["check_format", "choose_encoder"]


def check_format(path: Path | None, source: Source, chunked: bool, top_k: int | None) -> None:
    suffix = _suffix(path)
    if suffix not in (".npy", ".jsonl", ".parquet"):
        raise OutputError(f"cannot write {path}: end its name in .npy, .jsonl or .parquet")
    if suffix != ".jsonl" and top_k is not None:
        raise OutputError(
            f"cannot write {path} with --top-k, as it has a column for each label; use .jsonl, or "
            "leave that out"
        )
    if suffix == ".npy" and (source.has_ids or chunked):
        lost = "which text each chunk comes from" if chunked else "the ids"
        raise OutputError(
            f"cannot write {path}: an .npy cannot hold {lost}; use .parquet or .jsonl"
        )


def choose_encoder(
    path: Path | None,
    file: BinaryIO,
    source: Source,
    footers: BinaryIO | None = None,
    top_k: int | None = None,
) -> Encoder:
    """It goes on from what `file` holds. Parquet also needs the `footers` of that."""
    if _suffix(path) == ".parquet":
        from crosslane.jobs.writing.parquet import ParquetEncoder  # pyarrow is slow to import

        return ParquetEncoder(file, source.id_type, footers)
    return NpyEncoder(file) if _suffix(path) == ".npy" else JsonLinesEncoder(file, top_k)


def _suffix(path: Path | None) -> str:
    return path.suffix.lower() if path else ".jsonl"
