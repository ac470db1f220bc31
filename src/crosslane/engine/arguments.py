"""Checks on what a caller passes to a Model."""

from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Literal, get_args

from crosslane.engine.results import Usage
from crosslane.errors import InputError, TextError

LongText = Literal["truncate", "refuse"]
_LONG_TEXT_CHOICES = get_args(LongText)


def text_list(texts: Iterable[str], name: str = "texts") -> list[str]:
    if type(texts) is not list:
        if isinstance(texts, str):
            raise InputError(f"{name} must be a list of strings; for one text, pass [text]")
        # These can be iterated, but give bytes, keys, column names, or no order to answer in.
        misleading = isinstance(texts, bytes | bytearray | Mapping | Set)
        if misleading or not isinstance(texts, Iterable) or getattr(texts, "ndim", 1) != 1:
            raise InputError(f"{name} must be a list of strings, not {type(texts).__name__}")
        texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            kind = "None" if text is None else f"of type {type(text).__name__}"
            raise TextError(index, f"is {kind}; pass a string")
    return texts


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def refuses_long_text(long_text: str) -> bool:
    if long_text not in _LONG_TEXT_CHOICES:
        raise InputError(
            f'long_text must be "truncate" or "refuse", not {long_text!r}; '
            "to split long texts, use embed_chunks"
        )
    return long_text == "refuse"


def check_usage(usage: object) -> None:
    if usage is not None and not isinstance(usage, Usage):
        raise InputError(f"usage must be a crosslane.Usage, not {type(usage).__name__}")
