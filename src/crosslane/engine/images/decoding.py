"""From a path, encoded bytes or a PIL image to the pixels that a model takes.

Pillow releases the GIL while it decodes and resizes, so threads do this in parallel.
"""

import errno
import io
import os
import re
import stat
from contextlib import suppress
from threading import Lock
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from crosslane.checkpoints import Preprocessing
from crosslane.engine.images.sources import (
    FORMATS,
    MAX_BYTES,
    MAX_PIXELS,
    MAX_RATIO,
    Encoded,
    Item,
)

_URL = re.compile(r"[a-z][a-z0-9+.-]{1,20}://|data:", re.IGNORECASE)
_READABLE = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PPM"
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A caller's image may be in a call twice, and two threads must not both read it from its file.
_locks: list[Lock] = []


class Unusable(Exception):
    """Its message goes after the image's name."""


def decode(source: object, steps: Preprocessing) -> Item:
    try:
        image = _fitted(_in_mode(_read(source), steps.channels), steps)
    except Unusable:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        most = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        raise Unusable(f"has more than the limit of {most:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise Unusable(
            f"is not a {_READABLE} image, or its header is corrupt; save it as one of those"
        ) from None
    except Exception as error:  # Pillow's readers raise many kinds
        cause = str(error) or type(error).__name__
        raise Unusable(f"is corrupt or cut off ({cause}); replace it, or leave it out") from None
    return np.frombuffer(image.tobytes(), np.uint8)


def pixel_count(encoded: Encoded) -> int:
    with suppress(Exception):
        width, height = Image.open(io.BytesIO(encoded), formats=FORMATS).size
        return width * height if width * height <= MAX_PIXELS else 0
    return 0


def _read(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        with _locks[id(source) % len(_locks)]:
            if getattr(source, "tile", None) and source.format not in (*FORMATS, "MPO"):
                raise Unusable(
                    f"is in the format {source.format}, which is not read; call its load() "
                    f"first, or save it as {_READABLE}"
                )
            if getattr(source, "tile", None) and not getattr(source, "fp", None):
                raise Unusable("was closed before it was read; keep it open, or pass its path")
            return _loaded(source)
    if isinstance(source, Encoded):
        _check_length(memoryview(source).nbytes)
        return _loaded(Image.open(io.BytesIO(source), formats=FORMATS))
    if isinstance(source, str | os.PathLike):
        with _opened(os.fsdecode(source)) as file:
            return _loaded(Image.open(file, formats=FORMATS))
    kind = "None" if source is None else f"of type {type(source).__name__}"
    hint = ", such as PIL.Image.fromarray gives" if isinstance(source, np.ndarray) else ""
    raise Unusable(f"is {kind}; pass a path, a file's bytes or a PIL image{hint}")


def _opened(path: str) -> BinaryIO:
    """It looks first, since opening a pipe could wait for ever."""
    try:
        facts = os.stat(path)  # noqa: PTH116
        if stat.S_ISDIR(facts.st_mode):
            raise Unusable("is a folder; pass the paths of the images in it")
        if not stat.S_ISREG(facts.st_mode):
            raise Unusable("is not a regular file; read it, and pass its bytes")
        _check_length(facts.st_size)
        return open(path, "rb")  # noqa: PTH123
    except (OSError, ValueError) as error:
        absent = None, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG
        if isinstance(error, OSError) and error.errno not in absent:
            raise Unusable(f"cannot be read: {error.strerror}; check the file") from None
    if _URL.match(path):
        raise Unusable("is a URL, and those are never fetched; pass the image's bytes")
    raise Unusable("is not a file that exists; this model takes images, so a string is a path")


def _check_length(count: int) -> None:
    if not count:
        raise Unusable("is empty; replace it, or leave it out")
    if count > MAX_BYTES:
        raise Unusable(f"has {count:,} bytes, and the limit is {MAX_BYTES:,}; scale it down")


def _loaded(image: Image.Image) -> Image.Image:
    """Upright. Until it is loaded, only its header has been read."""
    width, height = image.size
    size = f"is {width:,} x {height:,} pixels"
    if width * height > MAX_PIXELS:
        raise Unusable(f"{size}, and the limit is {MAX_PIXELS:,} in all; scale it down")
    if not width * height:
        raise Unusable("has no pixels; replace it, or leave it out")
    if max(width, height) > MAX_RATIO * min(width, height):
        raise Unusable(f"{size}, and a side may be at most {MAX_RATIO} times the other; crop it")
    image.load()
    turn = None
    with suppress(Exception):  # broken metadata does not spoil the pixels
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if turn is None:
        return image
    turned = image.transpose(turn)
    turned.format = image.format
    return turned


def _in_mode(image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip
    elif image.mode in ("I", "F"):
        raise Unusable("has 32-bit samples, which have no fixed range; convert it to 8 or 16 bits")
    if image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def _fitted(image: Image.Image, steps: Preprocessing) -> Image.Image:
    height, width = steps.resized(image.height, image.width)
    if image.size != (width, height):
        image = image.resize((width, height), steps.resample)
    for height, width in steps.crops:  # beyond the edge is black
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    return image


def _make_locks() -> None:
    _locks[:] = (Lock() for _ in range(251))


_make_locks()
os.register_at_fork(after_in_child=_make_locks)
