"""What a command writes beside a job's rows: a report, a trace, and no file over another."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from crosslane.engine import trace
from crosslane.errors import OutputError
from crosslane.jobs.writing.destination import open_destination, reporting


@contextmanager
def ending_if_the_reader_leaves() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)


def print_out(text: str) -> None:
    with ending_if_the_reader_leaves(), open_destination(None, None) as file, reporting(None):
        file.write(f"{text}\n".encode())


def keep_apart(path: Path, other: Path | None, role: str) -> None:
    """Refuse `path` if it is `other`, under any name. Neither need exist. None is stdout."""
    same = other is not None and os.path.realpath(path) == os.path.realpath(other)
    with suppress(OSError):
        same = same or os.path.samestat(path.stat(), other.stat() if other else os.fstat(1))
    if same:
        raise OutputError(f"cannot write {path}: it is {role}; choose another name")


@contextmanager
def tracing(
    name: str | None, output: Path | None, source: os.stat_result | None = None
) -> Iterator[None]:
    """As with any output, the file appears only if the block succeeds."""
    if name is None:
        yield
        return
    if name in ("", "-"):
        raise OutputError("--trace needs the name of a file, such as trace.json")
    path = Path(name)
    keep_apart(path, output, "the output" if output else "standard output")
    with open_destination(path, source) as file, ExitStack() as timeline:
        with _naming(path, file.name):
            timeline.enter_context(trace(file.name))
        yield
        with _naming(path, file.name):
            timeline.close()


@contextmanager
def _naming(path: Path, temporary: str) -> Iterator[None]:
    """The engine is given the temporary file, whose name would mean nothing to the user."""
    try:
        yield
    except OutputError as error:
        raise OutputError(str(error).replace(temporary, str(path))) from None
