"""The formats that hold one record a line: plain text and JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any

from crosslane.jobs.reading.source import Origin, ReadOptions, Record, SourceError

_JSON_KINDS = {int: "a number", float: "a number", bool: "true or false", list: "an array"}


def read_text(lines: Iterator[str], options: ReadOptions, origin: Origin) -> Iterator[Record]:
    """A text's id is its line number."""
    if options.column not in (None, "text") or options.id_column not in (None, "line"):
        raise origin.error(
            None, "plain text has no columns; use --id-column line, or give the right --format"
        )
    for number, line in _skip_blanks(lines, origin):
        if number in origin.undecodable:
            yield origin.reject(number, origin.undecodable.pop(number), line)
        else:
            yield line.rstrip("\r\n"), number, number


def read_json_lines(lines: Iterator[str], options: ReadOptions, origin: Origin) -> Iterator[Record]:
    """A line holds an object, or a string, which stands for an object with only a text."""
    text_key, id_key = options.text_column, options.id_column
    for number, line in _skip_blanks(lines, origin):
        try:
            record = _record(line, number, text_key, id_key, origin)
        except SourceError as error:
            if number == origin.blanks + 1 and line.lstrip().startswith("["):
                raise  # the whole file is an array, so no line of it is a row
            record = origin.reject(number, error.cause, line)
        yield record


def _record(line: str, number: int, text_key: str, id_key: str | None, origin: Origin) -> Record:
    if number in origin.undecodable:
        raise origin.error(number, origin.undecodable.pop(number))
    if line.lstrip().startswith("["):
        raise origin.error(
            number,
            "this is a JSON array, but JSON Lines has one object a line; "
            "convert it with jq -c '.[]'",
        )
    value = _parse(line, number, origin)
    if isinstance(value, str):
        value = {"text": value}
    elif not isinstance(value, dict):
        raise origin.error(number, 'it is not an object; write it as {"text": "..."}')
    text = _look_up(value, text_key, "--column", number, origin)
    if text is not None and not isinstance(text, str):
        kind = _JSON_KINDS.get(type(text), "an object")
        raise origin.error(
            number, f"{text_key!r} is {kind}; make it a string, or choose another --column"
        )
    id_ = None if id_key is None else _look_up(value, id_key, "--id-column", number, origin)
    return text or "", id_, number


def _skip_blanks(lines: Iterator[str], origin: Origin) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            origin.skip_blank(number)
        else:
            yield number, line


def _parse(line: str, number: int, origin: Origin) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        rest = line[error.pos : error.pos + 20].rstrip()
        cause = f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end'}"
    except (ValueError, RecursionError):
        cause = "a number or a nesting is too large"
    raise origin.error(number, f"it is not valid JSON ({cause}); write one whole object a line")


def _look_up(value: dict[str, Any], key: str, flag: str, number: int, origin: Origin) -> Any:
    if key in value:
        return value[key]
    names = list(value)
    return value[names[origin.find_column(names, key, flag, number)]]
