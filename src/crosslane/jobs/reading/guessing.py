"""The format of an input whose name does not give it, such as standard input or a .txt."""

import re
from collections.abc import Sequence
from itertools import pairwise

from crosslane.jobs.reading.source import Format, ReadOptions

_JSON = re.compile(r'\{\s*"|\[\s*\{\s*"')
_EXCEL_HINT_OR_BARE_NAMES = re.compile(r'sep=.|"?\w*"?([,;\t]"?[a-z_]\w*"?)+', re.I | re.ASCII)


def guess_format(head: Sequence[str], options: ReadOptions) -> Format:
    """Anything can be read as text, so a table must not be: its header would get a vector."""
    lines = [line[:2000].strip("\r\n") for line in head if line.strip()][:8] or [""]
    if options.describes_a_table:
        return _table(lines[0])
    if _JSON.match(lines[0].lstrip()) or lines[0] == "[":
        return Format.JSONL
    for line, following in pairwise([*lines, ",;\t"]):
        if any(d in following and _is_header(line.split(d)) for d in ",;\t"):
            return _table(line)
    if len(lines) > 1 and _JSON.match(lines[1]):  # under a comment or a code fence
        return Format.JSONL
    names_a_column = options.column is not None or options.id_column not in (None, "line")
    if names_a_column or _EXCEL_HINT_OR_BARE_NAMES.fullmatch(lines[0]):
        return _table(lines[0])
    return Format.TEXT


def _table(line: str) -> Format:
    return Format.TSV if "\t" in line else Format.CSV


def _is_header(cells: list[str]) -> bool:
    """`id, text` is one, but `we index images, text, and sound` is not."""
    names = [cell.strip(' "').lower() for cell in cells]
    is_prose = any(cell.startswith(" ") for cell in cells) and any(" " in name for name in names)
    return len(names) > 1 and "text" in names and not is_prose
