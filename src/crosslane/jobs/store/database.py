"""Opening a store's folder: its lock, its database, and its format."""

import fcntl
import os
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from crosslane.errors import CrosslaneError

VERSION = 1
_APPLICATION = int.from_bytes(b"xlan")
_SCHEMA = f"""
BEGIN;
CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    is_removed INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX files_to_remove ON files (expires_at) WHERE NOT is_removed;
CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    endpoint TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    completion_window TEXT NOT NULL,
    metadata TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    keep_seconds INTEGER NOT NULL,
    output_file_id TEXT NOT NULL,
    error_file_id TEXT NOT NULL,
    status TEXT NOT NULL,
    model TEXT,
    model_digest TEXT,
    in_progress_at INTEGER,
    cancelling_at INTEGER,
    finished_at INTEGER,
    total INTEGER NOT NULL,
    input_done INTEGER NOT NULL,
    output_bytes INTEGER NOT NULL,
    error_bytes INTEGER NOT NULL,
    completed INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    problems TEXT NOT NULL
);
CREATE INDEX unfinished_batches ON batches (input_file_id) WHERE finished_at IS NULL;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class StoreError(CrosslaneError):
    """The store cannot be opened or written. What it has acknowledged is still there."""


def open_database(folder: Path, stack: ExitStack) -> sqlite3.Connection:
    """The folder is this process's until `stack` is closed, or the process dies."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StoreError(
            f"another server is using {folder}; stop it, or choose another --data-dir"
        ) from None

    path = folder / "store.sqlite"
    database = stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
    application, version, schema = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "schema_version")
    )
    if application != _APPLICATION and (application or version or schema):
        raise StoreError(f"{path} is another program's database; choose another --data-dir")
    if version > VERSION:
        raise StoreError(
            f"{folder} has format {version}, and this crosslane reads up to {VERSION}; upgrade "
            "crosslane, or choose another --data-dir"
        )
    if not version and any((folder / "files").glob("file-*")):  # which would be taken for strays
        raise StoreError(
            f"{folder} has files but no {path.name}; restore that, or choose another --data-dir"
        )
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")
    if not version:
        database.executescript(_SCHEMA)
    (folder / "files").mkdir(exist_ok=True)
    for each in (folder, folder.resolve().parent):
        sync_folder(each)
    return database


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # one that may be entered but not listed
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
