"""The images of a request: noticing them, and from their base64 to the bytes of their files."""

import ctypes
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct

from crosslane.errors import ImageError, TextError
from crosslane.jobs.signatures import DATA_URL, from_base64, starts_a_base64_image, starts_an_image
from crosslane.server.faults import Fault, Refusal

MAX_PIXELS = 2**29  # in the images of one request, as they come
MAX_BYTES = 2**27  # of those, as the model takes them

_URL = re.compile(r"\s*(?:[a-z][a-z0-9+.-]{0,30}://|(?:file|blob):)", re.IGNORECASE)
_HEAD = 256  # characters of a string, which show whether it is an image

Base64 = Annotated[str, Meta(description="An image's file in base64, bare or as a data: URL.")]


class Content(Struct, kw_only=True):
    """An input that says what it is, as in Jina's API. It has one of the two."""

    image: Base64 | None = None
    text: str | None = None


Item = str | list[int] | Content


def is_marked(item: object) -> bool:
    """As an image. A plain string never is, since a user's text may look like anything."""
    return isinstance(item, Content) and item.image is not None


def count_images(chunks: Sequence[bytes], strings: int = 64) -> int:
    """A glance at the first few strings of some JSON, or at a bare file. It may miss one."""
    if starts_an_image(next(filter(None, chunks), b"")):
        return 1
    count, quotes = 0, 2 * strings
    for chunk in chunks:
        at = 0
        while quotes and (at := chunk.find(b'"', at) + 1):
            count += starts_a_base64_image(chunk[at : at + _HEAD].decode("latin-1"))
            quotes -= 1
    return count


def not_for_texts(model: str, index: int) -> Refusal:
    return Refusal(
        Fault.WRONG_MODEL,
        f"input {index} is an image, and {model} takes texts; use a model of images",
    )


def as_text(model: str, index: int, item: Item) -> str | list[int]:
    if not isinstance(item, Content):
        return item
    if is_marked(item):
        raise not_for_texts(model, index)
    if item.text is None:
        raise TextError(index, 'is an object with no "text"; add that, or send a string')
    return item.text


def as_files(model: str, items: Sequence[Item]) -> list[bytes]:
    return [_file(model, index, item) for index, item in enumerate(items)]


def warm() -> None:
    from PIL import Image, _imaging

    from crosslane.engine.images import decoding  # noqa: F401

    Image.init()
    warnings.filterwarnings("ignore", module="PIL")  # or a client's file could write to the log
    with suppress(AttributeError, OSError):  # libtiff prints its errors itself, if Pillow has it
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


def _file(model: str, index: int, item: Item) -> bytes:
    if isinstance(item, list) or (isinstance(item, Content) and item.text is not None):
        raise Refusal(
            Fault.WRONG_MODEL,
            f"input {index} is a text, and {model} takes images; use a model of texts",
        )
    if not (text := item.image if isinstance(item, Content) else item):
        raise Refusal(Fault.EMPTY, f"image {index} is empty; leave it out")
    if _URL.match(text):
        raise ImageError(index, "is a URL, and the server fetches none; send the file in base64")
    prefix = DATA_URL.match(text)
    try:
        # A word or a path may be valid base64 too.
        if prefix or len(text) > _HEAD or starts_a_base64_image(text):
            return from_base64(text[prefix.end() :] if prefix else text)
    except ValueError:
        pass
    raise ImageError(
        index,
        f"is not an image in base64, and {model} takes neither texts nor paths; send the file's "
        "bytes in base64, bare or as a data: URL",
    )
