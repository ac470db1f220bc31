"""Files and batches. Whatever a method has returned from survives a kill or a power cut.

Bytes are synced before the row that counts them is committed. So a crash can leave only bytes that
no row counts, and those are written over or removed.
"""

import json
import os
import re
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from crosslane.errors import InputError
from crosslane.jobs.store.database import StoreError, open_database, sync_folder
from crosslane.jobs.store.rows import BatchRow, FileRow, Progress, Status

__all__ = ["Store", "StoreError"]

Row = TypeVar("Row", FileRow, BatchRow)

MAX_PROBLEMS = 100  # that a batch lists. Its error file has them all.
_TABLES = {FileRow: "files", BatchRow: "batches"}
_FILE_ID = re.compile(r"file-[0-9a-f]{24}")
_IN_USE = "SELECT input_file_id FROM batches WHERE finished_at IS NULL"


class Store:
    """For one thread at a time. The clock is passed in."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with ExitStack() as stack, self.reporting():
            self._database = open_database(folder, stack)
            self._remove_strays()
            self._stack = stack.pop_all()

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self._stack.close()

    @staticmethod
    def new_id(prefix: str = "file-") -> str:
        return prefix + secrets.token_hex(12)

    def path(self, file_id: str) -> Path:
        assert _FILE_ID.fullmatch(file_id)
        return self.folder / "files" / file_id

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StoreError(
                f"cannot use {self.folder}: {cause}; check its space and permissions"
            ) from error

    def add_file(self, row: FileRow) -> None:
        """Its bytes are at its path, and synced."""
        with self._changing():
            sync_folder(self.folder / "files")
            self._insert(row)

    def file(self, id_: str, now: int) -> FileRow | None:
        return next(iter(self._select(FileRow, "id = ? AND expires_at > ?", id_, now)), None)

    def files(
        self, now: int, purpose: str | None, after: str | None, limit: int, newest_first: bool
    ) -> list[FileRow]:
        where = "expires_at > ? AND purpose = coalesce(?, purpose)"
        return self._page(FileRow, where, (now, purpose), after, limit, newest_first)

    def delete_file(self, id_: str, now: int) -> None:
        """A batch that is reading it keeps its bytes until it has finished."""
        try:
            self._hide(id_)
        except StoreError:  # on a full disk, this is what makes room to note it
            with self.reporting():
                if (id_,) not in self._database.execute(_IN_USE).fetchall():
                    self.path(id_).unlink(missing_ok=True)
            self._hide(id_)
        with suppress(StoreError):
            self.sweep(now)

    def sweep(self, now: int) -> None:
        """Free the bytes of deleted and expired files. A row stays, to list on from."""
        due = "SELECT id FROM files WHERE NOT is_removed AND expires_at <= ?"
        with self._changing():
            ids = self._database.execute(f"{due} AND id NOT IN ({_IN_USE})", (now,)).fetchall()
            for (id_,) in ids:
                self.path(id_).unlink(missing_ok=True)
            change = "UPDATE files SET is_removed = 1, expires_at = 0, filename = '' WHERE id = ?"
            self._database.executemany(change, ids)

    def add_batch(self, row: BatchRow) -> bool:
        """Returns whether its input is there to be read."""
        source = self.file(row.input_file_id, row.created_at)
        if source is None or source.purpose != "batch" or self._size(source.id) < source.bytes:
            return False
        with self._changing():
            self._insert(row)
        return True

    def batch(self, id_: str) -> BatchRow | None:
        return next(iter(self._select(BatchRow, "id = ?", id_)), None)

    def batches(self, after: str | None, limit: int) -> list[BatchRow]:
        return self._page(BatchRow, "1", (), after, limit, newest_first=True)

    def unfinished(self) -> list[BatchRow]:
        return self._select(BatchRow, "finished_at IS NULL ORDER BY number")

    def start(
        self, id_: str, total: int, model: str | None, digest: str | None, now: int
    ) -> BatchRow:
        row = replace(self._known(id_), total=total, model=model, model_digest=digest)
        if row.status == "validating":
            row = replace(row, status="in_progress", in_progress_at=now)
        return self._update(row)

    def cancel(self, id_: str, now: int) -> BatchRow:
        row = self._known(id_)
        if row.is_finished or row.status == "cancelling":
            return row
        return self._update(replace(row, status="cancelling", cancelling_at=now))

    def advance(self, id_: str, stretches: Sequence[Progress]) -> BatchRow:
        """They must go on from the checkpoint, which is what keeps a line from counting twice."""
        row = self._known(id_)
        if [row.input_done, *(s.end for s in stretches[:-1])] != [s.start for s in stretches]:
            raise ValueError("these results do not follow the checkpoint")
        problems = json.loads(row.problems) + [p for each in stretches for p in each.problems]
        return self._update(
            replace(
                row,
                input_done=stretches[-1].end,
                output_bytes=self._put(
                    row.output_file_id, row.output_bytes, [s.output for s in stretches]
                ),
                error_bytes=self._put(
                    row.error_file_id, row.error_bytes, [s.errors for s in stretches]
                ),
                completed=row.completed + sum(each.completed for each in stretches),
                failed=row.failed + sum(each.failed for each in stretches),
                tokens=row.tokens + sum(each.tokens for each in stretches),
                problems=json.dumps(problems[:MAX_PROBLEMS]),
            )
        )

    def loss(self, id_: str) -> str | None:
        """Which of a batch's files something else has removed or cut short, if any."""
        row = self._known(id_)
        (source,) = self._select(FileRow, "id = ?", row.input_file_id)
        for kind, file_id, size in (
            ("input", source.id, source.bytes),
            ("output", row.output_file_id, row.output_bytes),
            ("error", row.error_file_id, row.error_bytes),
        ):
            if self._size(file_id) < size:
                return f"its {kind} file, {self.path(file_id)}, is missing or cut short"
        return None

    def finish(self, id_: str, status: Status, now: int, problem: object = None) -> BatchRow:
        """Its results become files. One that was being cancelled ends so, unless it failed."""
        row = self._salvaged(id_) if status == "failed" else self._known(id_)
        if row.status == "cancelling" and status != "failed":
            status = "cancelled"
        row = replace(row, status=status, finished_at=now)
        if problem is not None:
            row = replace(row, problems=json.dumps([problem, *json.loads(row.problems)]))
        results = (
            (row.output_file_id, "output", row.output_bytes),
            (row.error_file_id, "error", row.error_bytes),
        )
        with self._changing():
            for file_id, kind, size in results:
                if not size:
                    self.path(file_id).unlink(missing_ok=True)
                    continue
                with self._results(file_id, size) as descriptor:
                    os.ftruncate(descriptor, size)
                name, until = f"{id_}_{kind}.jsonl", now + row.keep_seconds
                self._insert(FileRow(file_id, name, "batch_output", size, now, until))
            return self._update(row)

    def _salvaged(self, id_: str) -> BatchRow:
        """With only the whole results that its files still have."""
        row = self._known(id_)
        output_bytes, completed = self._whole_lines(row.output_file_id, row.output_bytes)
        error_bytes, failed = self._whole_lines(row.error_file_id, row.error_bytes)
        return replace(
            row,
            output_bytes=output_bytes,
            completed=completed,
            error_bytes=error_bytes,
            failed=failed,
        )

    def _whole_lines(self, file_id: str, most: int) -> tuple[int, int]:
        """Their bytes and their count, within the first `most` bytes."""
        size = count = 0
        with self.reporting(), suppress(FileNotFoundError), self.path(file_id).open("rb") as file:
            while (line := file.readline(most - size)).endswith(b"\n"):
                size, count = size + len(line), count + 1
        return size, count

    def _size(self, file_id: str) -> int:
        with self.reporting(), suppress(FileNotFoundError):
            return self.path(file_id).stat().st_size
        return 0

    def _put(self, file_id: str, size: int, pieces: list[bytes | memoryview]) -> int:
        """Write after the first `size` bytes, and return the new size."""
        if any(map(len, pieces)):
            with self.reporting(), self._results(file_id, size) as descriptor:
                for left in (memoryview(piece) for piece in pieces):
                    while left:
                        written = os.pwrite(descriptor, left, size)
                        left, size = left[written:], size + written
        return size

    @contextmanager
    def _results(self, file_id: str, size: int) -> Iterator[int]:
        path = self.path(file_id)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if os.fstat(descriptor).st_size < size:
                raise StoreError(f"{path} has lost some of its results; restore it from a backup")
            yield descriptor
            os.fdatasync(descriptor)
        finally:
            os.close(descriptor)
        if not size:
            sync_folder(path.parent)

    def _remove_strays(self) -> None:
        """Uploads that were cut off."""
        kept = {
            id_ for (id_,) in self._database.execute("SELECT id FROM files WHERE NOT is_removed")
        }
        kept |= {
            id_ for row in self.unfinished() for id_ in (row.output_file_id, row.error_file_id)
        }
        for path in (self.folder / "files").iterdir():
            if _FILE_ID.fullmatch(path.name) and path.name not in kept:
                path.unlink()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self.reporting(), self._database:
            yield

    def _hide(self, id_: str) -> None:
        with self._changing():
            self._database.execute("UPDATE files SET expires_at = 0 WHERE id = ?", (id_,))

    def _known(self, id_: str) -> BatchRow:
        (row,) = self._select(BatchRow, "id = ?", id_)
        return row

    def _insert(self, row: FileRow | BatchRow) -> None:
        values = vars(row)
        columns, marks = ", ".join(values), ", ".join(f":{name}" for name in values)
        self._database.execute(
            f"INSERT INTO {_TABLES[type(row)]} ({columns}) VALUES ({marks})", values
        )

    def _update(self, row: BatchRow) -> BatchRow:
        changes = ", ".join(f"{name} = :{name}" for name in vars(row))
        with self._changing():
            self._database.execute(f"UPDATE batches SET {changes} WHERE id = :id", vars(row))
        return row

    def _select(self, kind: type[Row], where: str, *values: Any) -> list[Row]:
        columns = ", ".join(field.name for field in fields(kind))
        query = f"SELECT {columns} FROM {_TABLES[kind]} WHERE {where}"
        with self.reporting():
            return [kind(*row) for row in self._database.execute(query, values)]

    def _page(
        self,
        kind: type[Row],
        where: str,
        values: tuple[Any, ...],
        after: str | None,
        limit: int,
        newest_first: bool,
    ) -> list[Row]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        if after is not None:
            if not self._select(kind, "id = ?", after):
                raise InputError(f"after is {after!r}, which is no id in this list")
            where += f" AND number {beyond} (SELECT number FROM {_TABLES[kind]} WHERE id = ?)"
            values += (after,)
        return self._select(kind, f"{where} ORDER BY number {order} LIMIT ?", *values, limit)
