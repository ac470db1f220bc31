"""The stored form of a job's progress."""

import os
from pathlib import Path
from typing import Any

import msgspec

from crosslane.jobs.writing.destination import sync_folder

VERSION = 1
STATE, INPUTS = "state.json", "inputs.json"


class Unusable(Exception):
    """Why the saved work cannot be gone on with, as a clause; and any way out but to restart."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        self.cause, self.way_out = cause, way_out


class _Versioned(msgspec.Struct):
    version: int


class State(_Versioned):
    options: dict[str, Any]
    model: str
    precision: str
    records: str  # the digest of those that are done
    sizes: dict[str, int]  # of each data file. Bytes past that may be torn.
    texts: int
    empty_texts: int
    rows: int
    rejected: int
    tokens: int
    truncated: int
    at_bad_row: bool = False


def load_state(folder: Path) -> State | None:
    if not (folder / STATE).exists():
        return None
    if (version := _load(folder / STATE, _Versioned).version) > VERSION:
        raise Unusable(
            f"a newer crosslane saved it (format {version}, and this one reads {VERSION})",
            "upgrade crosslane",
        )
    return _load(folder / STATE, State)  # type: ignore[no-any-return]


def load_inputs(folder: Path) -> dict[str, str]:
    return _load(folder / INPUTS, dict[str, str])  # type: ignore[no-any-return]


def store(path: Path, value: object) -> None:
    """Whole or not at all, and on the disk when this returns."""
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(value))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def damaged(path: Path) -> Unusable:
    return Unusable(f"{path} is damaged")


def _load(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
        raise damaged(path) from None
