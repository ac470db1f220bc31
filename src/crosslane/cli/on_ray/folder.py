"""The output: a folder that appears whole or not at all.

    .NAME.*.tmp/drafts/   each attempt at a piece, under a name of its own
    .NAME.*.tmp/parts/    the one attempt at each that was accepted; renamed to NAME at the end

So a worker that was given up for dead, and still writes, cannot reach the output.
"""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crosslane.errors import OutputError
from crosslane.jobs.writing.destination import reporting, sync_folder

_OTHER_FORMATS = (".npy", ".jsonl")


class Folder:
    def __init__(self, name: Path, scratch: Path) -> None:
        self.name = name
        self.drafts = scratch / "drafts"
        self.parts = scratch / "parts"
        self.keep = False
        self._accepted: set[int] = set()

    def accept(self, piece: int, pieces: int, draft: str) -> bool:
        """Return whether this is the piece's first result. Names sort in input order."""
        if piece in self._accepted:
            return False
        width = max(len(str(pieces)), 5)
        with reporting(self.name):
            (self.drafts / draft).rename(self.parts / f"part-{piece:0{width}}.parquet")
        self._accepted.add(piece)
        return True

    def publish(self, pieces: int) -> None:
        if missing := pieces - len(self._accepted):
            raise _refusal(self.name, f"Ray dropped {missing:,} of its parts; run the job again")
        sync_folder(self.parts)
        target = self.name.resolve()
        try:
            self.parts.rename(target)  # which replaces nothing but an empty folder
        except OSError as error:
            self.keep = True
            raise _refusal(
                self.name, f"{error.strerror}; the whole output is in {self.parts}, so move that"
            ) from error
        sync_folder(target.parent)


@contextmanager
def building(name: Path, input_: Path) -> Iterator[Folder]:
    with reporting(name):
        target = name.resolve()
        if name.suffix.lower() in _OTHER_FORMATS:
            raise _refusal(name, "--ray writes a folder of Parquet files; name a folder")
        if target.is_relative_to(input_.resolve()):
            raise _refusal(name, "it is the input, or inside it; choose another name")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise _refusal(name, "it already exists; remove it, or choose another name")
        if target.is_mount():
            raise _refusal(name, "it is a mount point; name a new folder inside it")
        scratch = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    folder = Folder(name, scratch)
    try:
        with reporting(name):
            for each in (scratch, folder.drafts, folder.parts):
                each.mkdir()
            if target.exists():
                shutil.copymode(target, folder.parts)
        yield folder
    finally:
        if not folder.keep:
            with suppress(OSError):  # so that a worker that still runs can start no other draft
                folder.drafts.rename(scratch / "dropped")
            shutil.rmtree(scratch, ignore_errors=True)


def _refusal(name: Path, message: str) -> OutputError:
    return OutputError(f"cannot write {name}: {message}")
