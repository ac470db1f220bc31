"""A folder, read as its files one after another."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from crosslane.errors import InputError, OutputError
from crosslane.jobs.reading.source import Origin, Part, Record, Source

OpenFile = Callable[[Path], AbstractContextManager[Source]]


def open_folder(
    folder: Path, open_file: OpenFile, ours: Collection[Path]
) -> AbstractContextManager[Source]:
    """`ours` are the files that the job writes."""
    if not (files := named(list_files(folder, ours), folder)):
        raise InputError(
            f"{folder}: the folder has no files, but for any whose names start with . or _; "
            "check the path"
        )
    return open_files(Origin(str(folder)), files, open_file)


@contextmanager
def open_files(origin: Origin, files: dict[str, Path], open_file: OpenFile) -> Iterator[Source]:
    """One is open at a time."""
    reader = _Files(origin, files, open_file)
    with closing(reader.records()) as records:
        first = list(islice(records, 1))
        yield Source(
            reader.origin,
            chain(first, records),
            reader.fraction_read,
            reader.current.has_ids,
            reader.current.id_type,
            paths=files,
            parts=reader.parts,
        )


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "_"))


def list_files(
    folder: Path, ours: Collection[Path] = (), hides: Callable[[Path], bool] = is_hidden
) -> list[Path]:
    """By name, in code point order, with a subfolder's files at the place of its name."""
    streams, written = [], []
    for descriptor in (1, 2):  # they may be sent into the folder
        with suppress(OSError):
            streams.append(os.fstat(descriptor))
    for path in ours:
        with suppress(OSError):
            written.append((path, path.stat()))
    try:
        files = list(_walk(folder, streams, hides))
        for path, status in written:
            if any(os.path.samestat(status, file.stat()) for file in files):
                raise OutputError(
                    f"cannot write {path}: it is a file of the input folder; write elsewhere, "
                    "or delete it if it is an earlier output"
                )
        return files
    except OSError as error:
        raise InputError(
            f"{error.filename}: it cannot be read ({error.strerror}); mend that, or move it away"
        ) from error


def _walk(
    path: Path, skipped: list[os.stat_result], hides: Callable[[Path], bool]
) -> Iterator[Path]:
    status = path.stat()
    if any(os.path.samestat(status, other) for other in skipped):
        return
    if stat.S_ISREG(status.st_mode):
        yield path
    elif stat.S_ISDIR(status.st_mode):
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            if not hides(child):
                yield from _walk(child, [*skipped, status], hides)  # a link may lead back up
    else:
        raise InputError(f"{path}: it is a pipe or a device, not a file; move it out of the folder")


def named(files: list[Path], folder: Path) -> dict[str, Path]:
    """By their paths within the folder, with any bytes that are not UTF-8 as escapes."""
    names = (os.fsencode(path.relative_to(folder)) for path in files)
    return dict(zip((name.decode(errors="backslashreplace") for name in names), files, strict=True))


class _Files:
    current: Source

    def __init__(self, origin: Origin, files: dict[str, Path], open_file: OpenFile) -> None:
        self.origin, self._files, self._open = origin, files, open_file
        self.parts: list[Part] = []

    def records(self) -> Generator[Record, None, None]:
        row = 0
        for name, path in self._files.items():
            with self._open(path) as self.current:
                self.parts.append(Part(row, name, self.current.origin))
                for record in self.current.records:
                    row += 1
                    yield record
        self._sum_up()

    def fraction_read(self) -> float:
        within = self.current.fraction_read() or 0
        return (len(self.parts) - 1 + within) / len(self._files)

    def _sum_up(self) -> None:
        """A decision is stated once, however many files it was made for."""
        names = defaultdict(list)
        for _, name, origin in self.parts:
            for decision in origin.decisions:
                names[decision].append(name)
            if origin.blanks and not self.origin.blanks:
                self.origin.first_blank, self.origin.first_blank_in = origin.first_blank, name
            self.origin.blanks += origin.blanks
        for decision, (first, *others) in names.items():
            more = f" and {len(others):,} more" if others else ""
            self.origin.decisions.append(f"{first}{more}: {decision}")
