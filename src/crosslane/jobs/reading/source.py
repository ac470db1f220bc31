"""What every reader is given, and what it gives back."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from crosslane.errors import InputError

Record = tuple[str, Any, int]  # a text, its id, and its line (or row) counted from 1


class Format(StrEnum):
    TEXT = "text"
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"
    PARQUET = "parquet"


@dataclass(frozen=True)
class ReadOptions:
    """None means: work it out from the input."""

    column: str | None = None
    id_column: str | None = None
    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None  # 0: there is no header
    quoting: bool | None = None

    @property
    def text_column(self) -> str:
        return "text" if self.column is None else self.column

    @property
    def describes_a_table(self) -> bool:
        return (self.delimiter, self.header_line, self.quoting) != (None, None, None)


@dataclass
class Origin:
    """Names the places of an input in messages, and collects what a reader decided about it."""

    name: str
    unit: str = "line"
    decisions: list[str] = field(default_factory=list)
    blanks: int = 0
    first_blank: int = 0

    def error(self, place: int | None, message: str) -> InputError:
        where = self.name if place is None else f"{self.name}, {self.unit} {place}"
        return InputError(f"{where}: {message}")

    def skip_blank(self, line: int) -> None:
        self.blanks += 1
        self.first_blank = self.first_blank or line

    def find_column(self, names: Sequence[str], wanted: str, flag: str, place: int | None) -> int:
        """An exact name wins over one that differs in letter case or spaces."""
        found = [i for i, name in enumerate(names) if name == wanted]
        found = found or [i for i, name in enumerate(names) if fold(name) == fold(wanted)]
        if not found:
            raise self.error(place, no_such_column(names, wanted, flag))
        if len(found) > 1:
            raise self.error(place, f"{len(found)} columns are named {wanted!r}; rename one")
        return found[0]


@dataclass
class Source:
    """An open input. Its records can be read once."""

    origin: Origin
    records: Iterator[Record]
    fraction_read: Callable[[], float | None]  # None if the length is unknown
    has_ids: bool = False
    id_type: Any = None  # the ids' Arrow type, if the input declares one
    file: os.stat_result | None = None


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def no_such_column(names: Sequence[str], wanted: str, flag: str) -> str:
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names[:12]]
    found = ", ".join(shown + ["..."] * (len(names) > len(shown))) or "none"
    return f"there is no column {wanted!r} (found {found}); choose one with {flag}"
