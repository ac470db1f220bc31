"""Where output goes: a file that is replaced whole or not at all, or a stream."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from crosslane.errors import OutputError

_BUFFER_BYTES = 1 << 18
_WAYS_OUT = {
    errno.ENOSPC: "free some space, or write elsewhere",
    errno.EDQUOT: "free some space, or write elsewhere",
    errno.EFBIG: "raise the limit on file size, or write elsewhere",
    errno.ENOENT: "create its folder first",
    errno.EISDIR: "name a file",
    errno.ESPIPE: "an .npy needs a real file; write .jsonl to a pipe",
}


@contextmanager
def reporting(path: Path | None) -> Iterator[None]:
    """Turn a failure to write into a message. A reader that left is no fault, and passes."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        way_out = _WAYS_OUT.get(error.errno or 0, "write elsewhere")
        raise _refusal(path, f"{error.strerror or error}; {way_out}") from error


@contextmanager
def open_destination(
    path: Path | None, source: os.stat_result | None, tag: str | None = None
) -> Iterator[BinaryIO]:
    """No path means standard output. `source` is the input, which must not be written over.

    A caller that holds a lock gives a `tag`, so that kills do not pile up temporary files.
    """
    with ExitStack() as stack:
        with reporting(path):
            if is_replaced(path, source) and path:
                file = stack.enter_context(_replacing(path, tag))
            else:
                file = stack.enter_context(_streaming(path))
        yield file
        with reporting(path):
            stack.close()


def is_replaced(path: Path | None, source: os.stat_result | None) -> bool:
    """Whether this is a file, not a stream. One that must not be written is refused."""
    with reporting(path):
        existing = _status(path)
    regular = existing is None or stat.S_ISREG(existing.st_mode)
    if regular and existing and source and os.path.samestat(existing, source):
        raise _refusal(path, "it is the input; choose another name")
    if path and regular and existing and not os.access(path, os.W_OK):
        raise _refusal(path, "it is read-only; change its permissions, or choose another name")
    return regular and path is not None


@contextmanager
def open_in_place(path: Path) -> Iterator[BinaryIO]:
    """To read and write, with what it holds. The caller syncs whatever it means to keep."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", _BUFFER_BYTES)
    try:
        yield file
    finally:
        with suppress(OSError):
            file.close()


def take_permissions(file: BinaryIO, existing: os.stat_result) -> None:
    with suppress(OSError):  # only root may give a file away
        os.fchown(file.fileno(), -1, existing.st_gid)
        os.fchown(file.fileno(), existing.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(file.fileno(), stat.S_IMODE(existing.st_mode))


def _refusal(path: Path | None, message: str) -> OutputError:
    return OutputError(f"cannot write {path or 'standard output'}: {message}")


def _status(path: Path | None) -> os.stat_result | None:
    try:
        return path.stat() if path else os.fstat(1)
    except FileNotFoundError:
        return None


@contextmanager
def _streaming(path: Path | None) -> Iterator[BinaryIO]:
    """A pipe or a device, which must not be renamed over."""
    file = path.open("wb") if path else os.fdopen(1, "wb", _BUFFER_BYTES, closefd=False)
    with _closing(file):
        yield file


@contextmanager
def _replacing(path: Path, tag: str | None) -> Iterator[BinaryIO]:
    target = path.resolve()  # a link stays a link, and what it points to is replaced
    temporary = target.with_name(f".{target.name[:40]}.{tag or secrets.token_hex(6)}.tmp")
    try:
        if tag:
            temporary.unlink(missing_ok=True)
        with _closing(temporary.open("xb", _BUFFER_BYTES)) as file:
            if existing := _status(path):
                take_permissions(file, existing)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    sync_folder(target.parent)


@contextmanager
def _closing(file: BinaryIO) -> Iterator[BinaryIO]:
    """After a failure, a second one from flushing must not hide the first."""
    try:
        yield file
        file.close()
    finally:
        with suppress(OSError):
            file.close()


def sync_folder(folder: Path) -> None:
    """Make the rename last. The output is in place by now, so a refusal is no failure."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
