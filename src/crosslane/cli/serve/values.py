"""Values, from their text."""

import re
from fractions import Fraction

from crosslane.errors import InputError


def size(origin: str, text: str) -> int:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not found:
        raise InputError(f"{origin} must be a size, such as 16KiB")
    number, prefix, binary = found.groups()
    power = " kmgt".index(prefix or " ")
    return int(Fraction(number) * (1024 if binary else 1000) ** power)
