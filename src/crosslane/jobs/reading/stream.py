"""A file or a pipe as bytes, with a look at its start that needs no seek."""

import io
import os
import re
import select
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from crosslane.errors import InputError
from crosslane.jobs.reading.source import Chore, Origin
from crosslane.jobs.signatures import SIGNATURE

_HEAD_BYTES = 1 << 16
_CHORE_MILLISECONDS = 10

_IMAGE = "an image, not text; name its file or folder to a model of images, or move it away"
_NOT_TEXT = {
    rb"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV or as text",
    rb"\x1f\x8b": "compressed with gzip; unpack it, or pipe it in from zcat",
    rb"BZh\d1AY": "compressed with bzip2; unpack it, or pipe it in from bzcat",
    rb"\xfd7zXZ": "compressed with xz; unpack it, or pipe it in from xzcat",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or pipe it in from zstdcat",
    rb"%PDF-\d": "a PDF; extract its text first",
    rb"\{\\rtf": "rich text; save it as plain text",
    rb"ARROW1\0": "an Arrow file; save it as Parquet",
    rb"\x93NUMPY": "a NumPy array; give a file of texts",
    SIGNATURE: _IMAGE,
}
# These may be all ASCII, and a text may start as they do, so the name has to agree.
_NETPBM_START, _NETPBM_SUFFIXES = re.compile(rb"P[1-6]\s"), (".pbm", ".pgm", ".pnm", ".ppm")


class Stream(io.RawIOBase):
    """Reads `head` ahead, then gives every byte from the first."""

    def __init__(self, file: io.BufferedReader, origin: Origin) -> None:
        self.file = file
        self.status = os.fstat(file.fileno())
        self.head = file.read(_HEAD_BYTES)
        self._replay = io.BytesIO(self.head)
        self._origin = origin
        self._position = 0
        self._chore: Chore | None = None

    def while_waiting(self, chore: Chore) -> None:
        if not stat.S_ISREG(self.status.st_mode):
            self._chore, self._pipe = chore, select.poll()
            self._pipe.register(self.file, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._chore and self._chore() and not self._pipe.poll(_CHORE_MILLISECONDS):
            pass
        try:
            count = self._replay.readinto(buffer) or self.file.readinto1(buffer)
        except OSError as error:
            raise _unreadable(self._origin, error) from error
        self._position += count
        return count

    def fraction_read(self) -> float | None:
        if stat.S_ISREG(self.status.st_mode) and self.status.st_size:
            return self._position / self.status.st_size
        return None


@contextmanager
def open_stream(path: Path | None, origin: Origin) -> Iterator[Stream]:
    """No path means standard input."""
    with ExitStack() as stack:
        try:
            file = path.open("rb") if path else os.fdopen(0, "rb", closefd=False)
            stream = Stream(stack.enter_context(file), origin)
        except OSError as error:
            raise _unreadable(origin, error) from error
        for signature, verdict in _NOT_TEXT.items():
            if re.match(signature, stream.head):
                raise origin.error(None, f"it is {verdict}")
        if path and path.suffix.lower() in _NETPBM_SUFFIXES and _NETPBM_START.match(stream.head):
            raise origin.error(None, f"it is {_IMAGE}")
        yield stream


def _unreadable(origin: Origin, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        may_be_text = " " in str(error.filename)
        hint = ", or give a text as --text" if may_be_text else ""
        return origin.error(None, f"there is no such file; check the path{hint}")
    if isinstance(error, IsADirectoryError):
        return origin.error(None, "it is a folder; name a file in it")
    return origin.error(None, f"it cannot be read ({error.strerror})")
