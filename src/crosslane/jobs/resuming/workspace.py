"""The hidden folder beside an output in which it is made. One job at a time holds it."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from crosslane.errors import OutputError
from crosslane.jobs.resuming.state import STATE

_LONGEST_NAME = 200  # bytes, of the 255 that a file's name may have


def short_digest(path: Path | str) -> str:
    return sha256(os.fsencode(path)).hexdigest()[:12]


@contextmanager
def holding_workspace(output: Path) -> Iterator[Path]:
    """It is removed at the end, unless it holds a saved state."""
    target = output.resolve()
    name = target.name
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = f"{name[:40]}.{short_digest(name)}"
    folder = target.with_name(f".{name}.resume")
    while (lock := _lock(folder, output)) is None:
        pass
    try:
        yield folder
    finally:
        with suppress(OSError):
            if not (folder / STATE).exists():
                _remove(folder)
        os.close(lock)


def _lock(folder: Path, output: Path) -> int | None:
    """None if a job that was ending took the folder away meanwhile."""
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    try:
        _check_owner(folder, output)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise OutputError(
            f"cannot write {output}: another crosslane command is writing it; wait for that, "
            "stop it, or choose another name"
        ) from None
    except OSError:
        pass  # some network file systems have no locks
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(lock), (folder / "lock").stat()):
            return lock
    os.close(lock)
    return None


def _check_owner(folder: Path, output: Path) -> None:
    """Its name is known, so in a place such as /tmp someone else could have made it."""
    status = folder.lstat()
    is_public = folder.parent.stat().st_mode & stat.S_ISVTX
    if not stat.S_ISDIR(status.st_mode) or (is_public and status.st_uid != os.geteuid()):
        raise OutputError(
            f"cannot write {output}: {folder} is not a folder of yours; remove it, "
            "or choose another name"
        )


def _remove(folder: Path) -> None:
    """The lock goes last: from then on, the folder may be the next job's."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == "lock"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    folder.rmdir()
