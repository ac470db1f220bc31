"""Finds a table's header and delimiter from its first lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from crosslane.errors import InputError
from crosslane.jobs.reading.source import Format, Origin, ReadOptions, fold, no_such_column

if TYPE_CHECKING:
    from _csv import Reader

SEARCHED_LINES = 50

# The delimiter of a table with one column, whose texts may then hold bare commas. No line has
# it, since a lone surrogate is refused when the line is decoded.
_NO_DELIMITER = "\udfff"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    start: int  # the lines above the header, or above the first row if there is no header
    delimiter: str
    quoting: bool
    padded: bool = False  # a space follows each delimiter

    def parse(self, lines: Iterable[str], *, strict: bool = True) -> "Reader":
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def excel_hint(head: Sequence[str]) -> str | None:
    """The delimiter that a first line such as `sep=;` declares."""
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    return hint[1] if hint else None


def row_starts(head: Sequence[str]) -> list[int]:
    """The indexes of the lines that hold more than delimiters."""
    first = 1 if excel_hint(head) else 0
    return [start for start in range(first, len(head)) if head[start].strip(' \t\r\n,;|"')]


def find_layout(head: Sequence[str], options: ReadOptions, origin: Origin) -> Layout | None:
    """None if `head`, the file's first lines, holds nothing."""
    hint = excel_hint(head)
    given = options.delimiter or hint
    search = _Search(head, given, options, origin)
    starts = row_starts(head)
    if options.header_line:
        if options.header_line - 1 not in starts:
            raise origin.error(options.header_line, "there is no header here; check --header-line")
        start = options.header_line - 1
        return search.naming_the_column(start) or search.widest(start)
    if not starts:
        return None
    return search.headerless(starts[0]) if options.header_line == 0 else search.header(starts)


class _Search:
    def __init__(
        self, head: Sequence[str], delimiter: str | None, options: ReadOptions, origin: Origin
    ) -> None:
        self._head = head
        self._options = options
        self._origin = origin
        self._given = delimiter
        self._delimiters = delimiter or ("\t,;|" if options.format is Format.TSV else ",;\t|")

    def header(self, starts: list[int]) -> Layout:
        """The first line that names the column, if what stands above it is clearly no data."""
        found = [layout for start in starts if (layout := self.naming_the_column(start))]
        if not found:
            raise self._missing_column(starts)
        layout, width = found[0], self._filled(found[0])
        above = [self._layout(start, layout.delimiter) for start in starts if start < layout.start]
        if rivals := [row for row in above if self._reach(row) >= width]:
            raise self._ambiguous(rivals[0], layout)
        if width == 1 and (wider := [other for other in found if self._filled(other) > 1]):
            raise self._ambiguous(layout, wider[0])
        if above:
            self._origin.decisions.append(
                f"Took line {layout.start + 1} as the header, and skipped what is above it."
            )
        return layout

    def headerless(self, start: int) -> Layout:
        """The delimiter that gives every row the same number of columns."""
        for delimiter in self._delimiters:
            layout = self._layout(start, delimiter)
            rows = [row for row in self._rows(layout) if not is_blank(row)]
            if len(self._head) >= SEARCHED_LINES:
                del rows[-1:]  # the head may end inside it
            if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1:
                return layout
        if self._options.column is None:
            return self._layout(start, self._given or _NO_DELIMITER)
        return self.widest(start)

    def naming_the_column(self, start: int) -> Layout | None:
        wanted = fold(self._options.text_column)
        for delimiter in self._delimiters:
            layout = self._layout(start, delimiter)
            cells = self._cells(layout)
            if wanted in map(fold, cells):
                return layout if len(cells) > 1 or self._given else self._layout(start)
        return None

    def widest(self, start: int) -> Layout:
        layouts = [self._layout(start, delimiter) for delimiter in self._delimiters]
        return max(layouts, key=lambda layout: len(self._cells(layout)))

    def _layout(self, start: int, delimiter: str = _NO_DELIMITER) -> Layout:
        line = self._head[start].rstrip()
        padded = 0 < line.count(delimiter + " ") == line.count(delimiter)
        return Layout(start, delimiter, self._options.quoting is not False, padded)

    def _rows(self, layout: Layout) -> Iterable[list[str]]:
        try:
            yield from layout.parse(self._head[layout.start :], strict=False)
        except csv.Error:
            return  # reading the table reports this, with its line

    def _cells(self, layout: Layout) -> list[str]:
        return next(iter(self._rows(layout)), [])

    def _filled(self, layout: Layout) -> int:
        return sum(bool(cell.strip()) for cell in self._cells(layout))

    def _reach(self, layout: Layout) -> int:
        """A row's width without the empty cells at its end, with which Excel pads a title."""
        return max((n for n, cell in enumerate(self._cells(layout), 1) if cell.strip()), default=0)

    def _missing_column(self, starts: list[int]) -> InputError:
        """Show the likeliest header: the first line, unless it is a title above a wider table."""
        layouts = [self.widest(start) for start in starts]
        is_table = self._filled(layouts[-1]) > 1
        layout = next(each for each in layouts if not is_table or self._filled(each) > 1)
        message = no_such_column(self._cells(layout), self._options.text_column, "--column")
        return self._origin.error(
            layout.start + 1,
            f"{message}. With no header, add --header-line 0; for a text a line, --format text",
        )

    def _ambiguous(self, first: Layout, second: Layout) -> InputError:
        return self._origin.error(
            second.start + 1,
            f"this line names the column {self._options.text_column!r}, but line "
            f"{first.start + 1} could be the header too; choose with --header-line "
            f"{second.start + 1} or --header-line {first.start + 1}",
        )
