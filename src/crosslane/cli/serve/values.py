"""Values, from their text. `origin` is the flag or the variable that gave it, for an error."""

import re
from fractions import Fraction
from pathlib import Path

from crosslane.cli.job import from_shell
from crosslane.errors import InputError

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_MOST = 2**40


def size(origin: str, text: str, least: int) -> int:
    """Such as 500, 2MB (powers of 1,000) or 1.5 KiB (of 1,024)."""
    if found := _SIZE.fullmatch(text.strip()):
        number, prefix, binary = found.groups()
        unit = (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
        if least <= (count := int(Fraction(number) * unit)) <= _MOST:
            return count
    raise InputError(
        f"{origin} must be a size from {least} to 1TiB, such as 16KiB, 2MB or a count of bytes, "
        f"not {text!r}"
    )


def whole(origin: str, text: str, least: int = 1, most: int = _MOST) -> int:
    if (found := re.fullmatch(r"[0-9]{1,20}", text.strip())) and least <= int(found[0]) <= most:
        return int(found[0])
    raise InputError(f"{origin} must be a whole number from {least} to {most:,}, not {text!r}")


def seconds(origin: str, text: str) -> float:
    if (found := re.fullmatch(_NUMBER, text.strip())) and float(found[0]) <= 86400:
        return float(found[0])
    raise InputError(f"{origin} must be a number of seconds from 0 to 86,400, not {text!r}")


def shares(origin: str, text: str, device: str) -> tuple[float, ...]:
    parts = [part.strip() for part in text.split(",")]
    is_sound = all(re.fullmatch(_NUMBER, part) and float(part) > 0 for part in parts)
    if not is_sound or device == "auto" or len(parts) != device.count(",") + 1:
        raise InputError(
            f"{origin} must have a number above 0 for each name in --device, as in --device "
            f"cuda,cpu {origin} 3,1; it is {text!r}, and --device is {device!r}"
        )
    return tuple(map(float, parts))


def port(origin: str, text: str) -> int:
    if "://" in text:
        raise InputError(
            f"{origin} is {text!r}, a URL such as Kubernetes sets for a service; give --port a "
            "number"
        )
    return whole(origin, text, 0, 65535)


def host(origin: str, text: str) -> str:
    if not text.strip():  # which would bind every address
        raise InputError(f"{origin} is empty; give an address, such as 127.0.0.1 or 0.0.0.0")
    return text.strip().removeprefix("[").removesuffix("]") or text


def folder(origin: str, text: str) -> Path:
    if not text:  # as from a variable that is not set
        raise InputError(f"{origin} is empty; name a folder")
    return Path(text).absolute()


def key(origin: str, text: str) -> str:
    """An error must not quote it."""
    if not text.strip():
        raise InputError(f"{origin} is empty; give a key, or leave it out to serve without one")
    text = from_shell(text, origin)
    if text != text.strip() or not text.isprintable():
        raise InputError(
            f"{origin} has a line break, a control character or a space at one end, which a client "
            "cannot send; remove it"
        )
    return text


def web_origins(origin: str, texts: list[str]) -> tuple[str, ...]:
    """As a browser sends them, since they are compared as text."""
    each = [part.strip().lower().rstrip("/") for text in texts for part in text.split(",")]
    for text in each:
        if not _ORIGIN.fullmatch(text):
            raise InputError(
                f"{origin} must be * or an origin with no path, such as https://example.com, "
                f"not {text!r}"
            )
    return tuple(each)


def pooling(origin: str, text: str) -> str:
    if text == "splade":
        raise InputError(
            f"{origin} is splade, but crosslane has no sparse embeddings; use cls, mean or "
            "last-token with a dense model"
        )
    if text not in ("cls", "mean", "last-token"):
        raise InputError(f"{origin} must be cls, mean or last-token, not {text!r}")
    return text
