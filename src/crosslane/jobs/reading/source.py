"""What every reader is given, and what it gives back."""

import os
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from crosslane.errors import InputError

Record = tuple[str, Any, int]  # a text, its id, and its line (or row) counted from 1
Noun = Literal["text", "image"]
Chore = Callable[[], bool]  # does what it can without waiting, and says whether any is left


class SourceError(InputError):
    """An input is at fault, rather than an option."""

    cause: str  # the message, without the place


@dataclass(frozen=True)
class Bad:
    """In place of an id, it marks a row that is rejected. The text is then the row as it stands."""

    cause: str = field(repr=False)  # a saved digest must not depend on wording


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
    unit: str = "line"  # empty if the input is all one record
    decisions: list[str] = field(default_factory=list)
    blanks: int = 0
    first_blank: int = 0
    first_blank_in: str = ""  # the file, if this is a folder
    rejecting: bool = False  # a bad row becomes a record with a Bad id, and is no error
    undecodable: dict[int, str] = field(default_factory=dict)  # causes, for lines let through

    def error(self, place: int | None, message: str) -> SourceError:
        where = (
            f"{self.name}, {self.unit} {place}" if self.unit and place is not None else self.name
        )
        error = SourceError(f"{where}: {message}")
        error.cause = message
        return error

    def reject(self, place: int, cause: str, raw: str) -> Record:
        if not self.rejecting:
            raise self.error(place, cause)
        data = raw.rstrip("\r\n").encode(errors="surrogateescape")
        return data.decode(errors="backslashreplace"), Bad(cause), place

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


class Part(NamedTuple):
    """One file of a folder."""

    first_row: int
    name: str  # within the folder
    origin: Origin


@dataclass
class Source:
    """An open input. Its records can be read once."""

    origin: Origin
    records: Iterator[Record]
    fraction_read: Callable[[], float | None]  # None if the length is unknown
    has_ids: bool = False
    id_type: Any = None  # the ids' Arrow type, if the input declares one
    file: os.stat_result | None = None
    # What can be read again, by its name in the folder. A lone file has the name "".
    paths: Mapping[str, Path] = field(default_factory=dict)
    parts: Sequence[Part] = ()  # a folder's files, as far as they have been opened
    noun: Noun = "text"  # what a record is. An image's text is its path.
    # Has a chore done now and then, whenever reading a record might wait for a pipe.
    while_waiting: Callable[[Chore], None] = lambda chore: None

    def origin_of(self, row: int) -> Origin:
        return self.parts[self._part_at(row)].origin if self.parts else self.origin

    def name_of(self, row: int) -> str:
        if self.parts:
            return self.parts[self._part_at(row)].name
        return str(self.paths.get("", self.origin.name))

    def files_of(self, first_row: int, count: int) -> list[str] | None:
        """The file of each of these rows, if this is a folder."""
        if not self.parts:
            return None
        names: list[str] = []
        while len(names) < count:
            at = self._part_at(first_row + len(names))
            end = self.parts[at + 1].first_row - first_row if at + 1 < len(self.parts) else count
            names += [self.parts[at].name] * (min(end, count) - len(names))
        return names

    def _part_at(self, row: int) -> int:
        return bisect_right(self.parts, row, key=itemgetter(0)) - 1


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def no_such_column(names: Sequence[str], wanted: str, flag: str) -> str:
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names[:12]]
    found = ", ".join(shown + ["..."] * (len(names) > len(shown))) or "none"
    return f"there is no column {wanted!r} (found {found}); choose one with {flag}"
