"""What a caller may pass as an image, and the limits on it."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # 8,192 x 8,192
MAX_RATIO = 100  # of the long side to the short one
MAX_BYTES = 2**28  # of one encoded image
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # as Pillow names them
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png apng webp gif bmp tif tiff avif ppm pgm pbm pnm".split()  # noqa: SIM905
)

Item = NDArray[np.uint8]  # an image as a model takes it: height x width x channels bytes, in a row

Encoded = bytes | bytearray | memoryview
Source: TypeAlias = "str | os.PathLike[str] | Encoded | Image"
Sources: TypeAlias = "Iterable[Source]"


def name_of(source: object) -> str:
    """Its path, fit to print, or nothing."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "")
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    name = name if len(name) <= 200 else f"{name[:80]}...{name[-80:]}"
    return name if name.isprintable() else ascii(name)
