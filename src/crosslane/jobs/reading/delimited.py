"""CSV and TSV."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from crosslane.errors import InputError
from crosslane.jobs.reading.decoding import LONGEST
from crosslane.jobs.reading.layout import SEARCHED_LINES, Layout, find_layout, is_blank
from crosslane.jobs.reading.source import Origin, ReadOptions, Record

_LAST_HEADER_LINE = 10_000


def read_table(lines: Iterator[str], options: ReadOptions, origin: Origin) -> Iterator[Record]:
    delimiter = options.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"{delimiter!r} cannot be a delimiter; give one character, or 'tab'")
    if (options.header_line or 0) > _LAST_HEADER_LINE:
        raise InputError(f"--header-line is at most {_LAST_HEADER_LINE:,}; cut the lines above it")
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST))

    head = list(islice(lines, (options.header_line or 0) + SEARCHED_LINES))
    layout = find_layout(head, options, origin)
    if layout is None:
        if any(line.strip() for line in lines):
            raise origin.error(None, f"its first {len(head)} lines are blank; give --header-line")
        return
    body: Iterator[str] = islice(chain(head, lines), layout.start, None)
    raw: list[str] = []  # the lines of the latest row, if it may be rejected
    rows = _read_rows(
        _noting(body, raw) if origin.rejecting else body, raw, layout, options, origin
    )
    first_line, names = first = next(rows, (layout.start + 1, []))
    if options.header_line != 0 and (cause := _undecodable(first_line, raw, origin)):
        raise origin.error(first_line, cause)
    column, header = options.text_column, names
    if options.header_line == 0:
        rows = chain([first], rows)
        names, header = [str(number) for number in range(1, len(names) + 1)], []
        if options.column is None and len(names) == 1:
            column = "1"
    text_at = origin.find_column(names, column, "--column", first_line)
    id_at = None
    if options.id_column is not None:
        id_at = origin.find_column(names, options.id_column, "--id-column", first_line)

    width = len(names)
    for line, cells in rows:
        if origin.undecodable and (cause := _undecodable(line, raw, origin)):
            yield origin.reject(line, cause, "".join(raw))
        elif len(cells) != width:
            yield origin.reject(line, _ragged(len(cells), width, first_line, layout), "".join(raw))
        elif width > 1 and cells == header:
            yield origin.reject(line, "the header is repeated here; remove this line", "".join(raw))
        else:
            yield cells[text_at], None if id_at is None else cells[id_at], line


def _noting(lines: Iterator[str], raw: list[str]) -> Iterator[str]:
    for line in lines:
        raw.append(line)
        yield line


def _undecodable(line: int, raw: list[str], origin: Origin) -> str:
    causes = [origin.undecodable.pop(number, "") for number in range(line, line + len(raw))]
    return next(filter(None, causes), "")


def _read_rows(
    lines: Iterator[str], raw: list[str], layout: Layout, options: ReadOptions, origin: Origin
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = layout.parse(lines)
    # Many TSV files quote nothing. There, two stray quotes would join the rows between them.
    quotes_in_doubt = layout.delimiter == "\t" and options.quoting is None
    line, width = layout.start + 1, 0
    try:
        for cells in reader:
            following = layout.start + reader.line_num + 1
            if quotes_in_doubt and following > line + 1 and _could_be_rows(cells):
                raise origin.error(
                    line,
                    f"a quote joins this line to line {following - 1}, though each could be a "
                    "row; choose with --quoting or --no-quoting",
                )
            # In a table of one column, "" is how an empty text is told from a blank line.
            if not is_blank(cells) or (width == 1 and cells == [""]):
                width = width or len(cells)
                yield line, cells
            else:
                origin.skip_blank(line)
            line = following
            raw.clear()
    except csv.Error as error:
        cause = "is followed by more text" if "expected after" in str(error) else "is never closed"
        raise origin.error(
            line,
            f"a quoted field {cause}; close it and double the quotes inside it, "
            "or pass --no-quoting if quotes are just text",
        ) from error


def _could_be_rows(cells: list[str]) -> bool:
    return all(line.count("\t") == len(cells) - 1 for line in "\t".join(cells).splitlines() if line)


def _ragged(count: int, width: int, first_line: int, layout: Layout) -> str:
    if count > width:
        way_out = f"put quotes around a field that holds {layout.delimiter!r}"
    else:
        way_out = "add what is missing, or put quotes around a field that holds a line break"
    fields = "1 field" if count == 1 else f"{count} fields"
    return f"the row has {fields}, but line {first_line} has {width}; {way_out}"
