"""The format of an input whose name does not give it, such as standard input or a .txt."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from crosslane.jobs.reading.layout import excel_hint, row_starts
from crosslane.jobs.reading.source import Format, Origin, ReadOptions

_DELIMITERS = ",;\t|"
_JSON = re.compile(r'\{\s*"|\[\s*\{\s*"')
_BARE_NAMES = re.compile(r'"?\w*"?([,;\t|]"?[a-z_]\w*"?)+', re.I | re.ASCII)


def guess_format(head: Sequence[str], options: ReadOptions, origin: Origin) -> ReadOptions:
    """Anything can be read as text, so a table must not be: its header would get a vector.

    Nor may a guess cost a line. So unless an option or `sep=` says that this is a table, only its
    first line can be its header.
    """
    starts = row_starts(head)[:8]
    lines = [head[start][:2000].strip("\r\n") for start in starts] or [""]
    table = replace(options, format=Format.TSV if "\t" in lines[0] else Format.CSV)
    if options.describes_a_table or excel_hint(head):
        return table
    if _JSON.match(lines[0].lstrip()) or lines[0] == "[":
        return replace(options, format=Format.JSONL)
    pairs = list(pairwise([*lines, _DELIMITERS]))
    has_header = _is_header(*pairs[0], "text") or _is_header(*pairs[0], "id")
    if not has_header and len(lines) > 1 and _JSON.match(lines[1]):  # under a comment or a fence
        return replace(options, format=Format.JSONL)
    if options.column is not None or options.id_column not in (None, "line"):
        return table
    for start, (line, following) in zip(starts[1:], pairs[1:], strict=True):
        if not has_header and _is_header(line, following, "text"):
            raise origin.error(
                start + 1,
                "this line could be a table's header; choose --format text to read every line, "
                "or --format csv to skip those above it",
            )
    if has_header or _BARE_NAMES.fullmatch(lines[0]) or _is_tabbed([head[i] for i in starts]):
        return replace(table, header_line=starts[0] + 1)
    return replace(options, format=Format.TEXT)


def _is_header(line: str, following: str, name: str) -> bool:
    """`id, text` is one, but `we index images, text, and sound` is not."""
    for cells in (line.split(d) for d in _DELIMITERS if d in line and d in following):
        names = [cell.strip(' "').lower() for cell in cells]
        is_prose = any(cell.startswith(" ") for cell in cells) and " " in "".join(names)
        if name in names and not is_prose:
            return True
    return False


def _is_tabbed(lines: list[str]) -> bool:
    """Whether several lines have the same number of tabs, and not just as an indent."""
    counts = {line.count("\t") for line in lines}
    return len(lines) > 1 and len(counts) == 1 and any("\t" in line.strip() for line in lines)
