"""Numbers, lists and names, as they appear in sentences."""

import math
from collections.abc import Sequence


def printable(text: str) -> str:
    """One line. It may quote a file or a name, so nothing in it may command the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def milliseconds(seconds: float) -> str:
    """Three figures, down to a microsecond, with no unit."""
    value = float(f"{1e3 * seconds:.3g}")
    decimals = 2 - math.floor(math.log10(max(value, 0.1)))
    return f"{1e3 * seconds:,.{max(decimals, 0)}f}"
