"""Tells an image from a text by how it starts, in a file or in base64, without decoding it."""

import re
from binascii import a2b_base64

HEAD_BYTES = 24

# Those that cannot be decoded are still images, to be refused by name and not passed over.
SIGNATURE = (
    rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a.{0,6}[\0-\x08]|RIFF.{4}WEBP|BM.{4}\0{4}"
    rb"|II[*+]\0|MM\0[*+]|\0.{3}ftyp(?:avi[fs]|hei[cx]|mif1)|\0\0\0\x0c(?:JXL|jP)"
    rb"|P[56]\n\d+ \d+\n255\n"
)
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

_SIGNATURE = re.compile(SIGNATURE)
_START = re.compile(rf"(?:{DATA_URL.pattern})?([\w+/-]{{32}})", re.ASCII | re.IGNORECASE)
_REST = re.compile(r"[\w+/\r\n-]*+[=\s]*+", re.ASCII)
_STANDARD = bytes.maketrans(b"-_", b"+/")


def starts_an_image(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


def starts_a_base64_image(text: str) -> bool:
    """Bare, or as a data: URL."""
    if not (found := _START.match(text)):
        return False
    return text.startswith("data:image/") or starts_an_image(from_base64(found[1]))


def is_a_base64_image(text: str) -> bool:
    """With nothing after it, since a text may open by quoting one."""
    if not (found := _START.match(text)) or not starts_a_base64_image(text):
        return False
    return _REST.fullmatch(text, found.end()) is not None


def from_base64(text: str) -> bytes:
    """In either alphabet, with or without line breaks and padding. Raises ValueError."""
    digits = text.encode("ascii").translate(_STANDARD, b" \t\r\n").rstrip(b"=")
    return a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
