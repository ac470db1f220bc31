"""Tells whether a job is the one that was saved: its options, its model and its input."""

import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from crosslane.errors import InputError
from crosslane.jobs.reading import ReadOptions, Record, Source
from crosslane.jobs.resuming.state import State, Unusable
from crosslane.jobs.tasks import EmbedChunks, Task
from crosslane.jobs.workers import About

Options = dict[str, Any]  # by flag

_AT_ONCE = 128  # texts. A whole block's copy would be mapped afresh, and miss the cache.


def describe(task: Task, reading: ReadOptions) -> Options:
    """All the options that bear on the results."""
    command = type(task).__name__.lower().removesuffix("chunks")
    split = {"long_text": "split"} if isinstance(task, EmbedChunks) else {}
    values = split | vars(task) | vars(reading)
    return {"the command": command} | {_flag(key): _plain(v) for key, v in values.items()}


def check_options(saved: State, options: Options, rejecting: bool) -> None:
    free = set()
    if saved.at_bad_row:  # its message may have named one of these as the way out
        free = {_flag(name) for name in vars(ReadOptions())} - {"--column", "--id-column"}
        change = saved.options.get("--long-text"), options.get("--long-text")
        if change == ("refuse", "truncate") and not saved.rejected:
            free.add("--long-text")
    for flag in saved.options | options:
        before, now = saved.options.get(flag), options.get(flag)
        if before != now and flag not in free:
            raise Unusable(f"{flag} was {_shown(before)}, and is now {_shown(now)}", "put it back")
    if saved.rejected and not rejecting:
        raise Unusable("it has rejected rows, and --rejects is now not given", "put it back")


def check_model(saved: State, about: About) -> None:
    if saved.model != about.digest:
        raise Unusable(
            "the model has changed (its weights, pooling, tokenizer or prompts)",
            "use the earlier model",
        )
    if saved.precision != about.precision:
        raise Unusable(
            f"the precision was {saved.precision}, and is now {about.precision}",
            f"use --precision {saved.precision}",
        )


def digest_files(source: Source) -> dict[str, str]:
    digests = {}
    for name, path in source.paths.items():
        try:
            with path.open("rb") as file:
                digests[name] = file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"{path}: it cannot be read ({error.strerror})") from error
    return digests


def check_files(before: dict[str, str], now: dict[str, str], source: Source) -> None:
    if not now:
        raise Unusable("the input is now a pipe or --text", "name the earlier input")
    if ("" in before) != ("" in now):
        raise Unusable(f"the input was a {'file' if '' in before else 'folder'}", "put it back")
    for name in before | now:
        if before.get(name) != now.get(name):
            change = "is new" if name not in before else "has changed" if name in now else "is gone"
            path = source.paths.get(name) or os.path.join(source.origin.name, name)  # noqa: PTH118
            raise Unusable(f"the input {path} {change}", "undo that")


class Watch:
    """Notices an input that is written to while the job reads it."""

    def __init__(self, source: Source) -> None:
        self._before = dict(self._look(source.paths.values()))

    def check(self) -> None:
        for path, (inode, *state) in self._look(self._before):
            # A file that was renamed over is still read whole, as one version or the other.
            if inode == self._before[path][0] and state != self._before[path][1:]:
                raise InputError(f"{path} changed during the job; run it again once it is complete")

    @staticmethod
    def _look(paths: Iterable[Path]) -> Iterator[tuple[Path, list[int]]]:
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                yield path, [status.st_ino, status.st_size, status.st_mtime_ns]


class RecordsDigest:
    """Of the records so far. Each column has its own hash, so that blocks may be cut anywhere."""

    def __init__(self, source: Source) -> None:
        self._source, self._count = source, 0
        self._hashes = [sha256() for _ in range(4)]

    def add(self, records: list[Record], texts: list[str]) -> None:
        lengths, characters, ids, files = self._hashes
        if self._source.noun == "text":  # an image's is its path, and the folder may be moved
            lengths.update(array("q", map(len, texts)))
            for at in range(0, len(texts), _AT_ONCE):
                characters.update("".join(texts[at : at + _AT_ONCE]).encode(errors="surrogatepass"))
        if self._source.has_ids:
            ids.update("".join([f"{id_!a}\n" for _, id_, _ in records]).encode())
        if names := self._source.files_of(self._count, len(texts)):
            files.update("\0".join([*names, ""]).encode())
        self._count += len(texts)

    def hex(self) -> str:
        return sha256(b"".join(each.digest() for each in self._hashes)).hexdigest()


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _plain(value: object) -> object:
    """As it will read back from JSON. An argument may hold bytes that are not UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else repr(value)
