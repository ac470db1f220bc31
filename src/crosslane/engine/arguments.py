"""Checks on what a caller passes to a Model."""

import math
import re
import time
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from numbers import Integral, Real
from typing import Literal, TypeVar, cast, get_args

from crosslane.engine.courtesy import STEP, in_steps
from crosslane.engine.results import Usage
from crosslane.errors import InputError, TextError

T = TypeVar("T")

LongText = Literal["truncate", "refuse"]
Priority = Literal["online", "offline"]
_LONG_TEXT_CHOICES = get_args(LongText)
_AGES = 1e9  # seconds
_SIZE = re.compile(
    r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([KMGT])(i)?)?B?", re.IGNORECASE | re.ASCII
)


def ordered(inputs: Iterable[T], name: str, of: str) -> Iterable[T]:
    # These can be iterated, but give bytes, keys, column names, or no order to answer in.
    misleading = isinstance(inputs, bytes | bytearray | Mapping | Set)
    if misleading or not isinstance(inputs, Iterable) or getattr(inputs, "ndim", 1) != 1:
        raise InputError(f"{name} must be a list of {of}, not {type(inputs).__name__}")
    return inputs


def text_list(texts: Iterable[object], name: str = "texts") -> list[str]:
    """A copy, since a call reads it as it goes."""
    if type(texts) is not list:
        if isinstance(texts, str):
            raise InputError(f"{name} must be a list of strings; for one text, pass [text]")
        texts = list(ordered(texts, name, "strings"))
    copy: list[str] = []
    for part in in_steps(texts) if len(texts) > STEP else (texts,):
        for text in part:
            if not isinstance(text, str):
                kind = "None" if text is None else f"of type {type(text).__name__}"
                raise TextError(len(copy), f"is {kind}; pass a string")
            copy.append(text)
    return copy


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def refuses_long_text(long_text: str) -> bool:
    if not isinstance(long_text, str) or long_text not in _LONG_TEXT_CHOICES:
        raise InputError(
            f'long_text must be "truncate" or "refuse", not {long_text!r}; '
            "to split long texts, use embed_chunks"
        )
    return long_text == "refuse"


def is_offline(priority: object) -> bool:
    if not isinstance(priority, str) or priority not in ("online", "offline"):
        raise InputError(f'priority must be "online" or "offline", not {priority!r}')
    return priority == "offline"


def check_usage(usage: object) -> None:
    if usage is not None and not isinstance(usage, Usage):
        raise InputError(f"usage must be a crosslane.Usage, not {type(usage).__name__}")


def deadline(timeout: object) -> float:
    """On the clock of `time.monotonic`."""
    if timeout is None:
        return math.inf
    seconds = cast(float, timeout)
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not seconds >= 0:
        raise InputError(f"timeout must be None, or seconds from 0 up, not {timeout!r}")
    return time.monotonic() + float(seconds) if seconds < _AGES else math.inf


def fraction(name: str, value: object, least: float = 0, most: float = 1) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= cast(float, value) <= most):
        raise InputError(f"{name} must be a number from {least} to {most}, not {value!r}")
    return float(cast(float, value))


def byte_count(name: str, value: object) -> int:
    """A whole number, or text such as 500MB (powers of 1,000) or 1.5 GiB (of 1,024)."""
    size = 0
    if isinstance(value, str):
        if found := _SIZE.fullmatch(value.strip()):
            number, prefix, binary = found.groups()
            unit = (1024 if binary else 1000) ** ("KMGT".index(prefix.upper()) + 1 if prefix else 0)
            size = int(Fraction(number) * unit)
    elif isinstance(value, Integral) and not isinstance(value, bool):
        size = int(value)
    if not 2**20 <= size <= 2**50:
        raise InputError(
            f'{name} must be a size from 1MiB to 1024TiB, such as "4GiB", "500MB" or a count of '
            f"bytes, not {value!r}"
        )
    return size
