"""All that a job writes: its results, its rejects, and what lets it be resumed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from crosslane.errors import TextError
from crosslane.jobs.answering import Answer
from crosslane.jobs.reading import Bad, Source
from crosslane.jobs.results import Results
from crosslane.jobs.resuming import Journal, Options, open_journal
from crosslane.jobs.resuming.changes import Watch
from crosslane.jobs.tally import Tally
from crosslane.jobs.workers import About
from crosslane.jobs.writing import check_format, choose_encoder
from crosslane.jobs.writing.destination import is_replaced, open_destination, reporting
from crosslane.jobs.writing.encoders import as_text


@dataclass(frozen=True)
class Targets:
    output: Path | None  # none: standard output
    rejects: Path | None = None
    top_k: int | None = None  # of the labels, in JSON Lines

    @property
    def is_array(self) -> bool:
        return self.output is not None and self.output.suffix.lower() == ".npy"

    @property
    def listing(self) -> Path | None:
        """An .npy has no column for a folder's file names, so they go beside it."""
        return self.output.with_suffix(".files.jsonl") if self.output and self.is_array else None


@contextmanager
def open_outputs(
    targets: Targets, source: Source, options: Options, *, chunked: bool, restart: bool
) -> Iterator["Outputs"]:
    """The files appear only if the block succeeds, and the results last of all."""
    check_format(targets.output, source, chunked, targets.top_k)
    with ExitStack() as stack:
        yield Outputs(stack, targets, source, options, restart)


class Outputs:
    """Call `begin`, then `write` for each block, and then `finish`."""

    def __init__(
        self, stack: ExitStack, targets: Targets, source: Source, options: Options, restart: bool
    ) -> None:
        self._stack, self._targets, self._source = stack, targets, source
        self.is_rejecting = targets.rejects is not None
        self._watch = Watch(source)
        self._journal: Journal | None = None
        path, tag = targets.output, None
        if path and is_replaced(path, source.file):
            opening = open_journal(path, source, options, self.is_rejecting, restart)
            self._journal = stack.enter_context(opening)
            self._file, tag = self._journal.files["output"], self._journal.tag
        else:
            self._file = stack.enter_context(open_destination(path, source.file))

        def beside(other: Path | None, role: str) -> BinaryIO | None:
            if other is None:
                return None
            return stack.enter_context(open_destination(other, source.file, tag and tag + role))

        self._rejects = beside(targets.rejects, "r")
        self._listing = beside(targets.listing if source.parts else None, "f")

    def begin(self, about: About, nothing: Results) -> Tally:
        """Skips the records that are done. `nothing` gives an empty output its shape."""
        path, source, journal = self._targets.output, self._source, self._journal
        with reporting(path):
            tally = journal.begin(about) if journal else Tally()
            footers = journal.files["footers"] if journal else None
            self._encoder = choose_encoder(path, self._file, source, footers, self._targets.top_k)
            self._stack.enter_context(closing(self._encoder))
            shape = replace(nothing, files=source.files_of(0, 0))
            self._encoder.write(shape, tally.texts, [] if source.has_ids else None)
        return tally

    def write(self, found: Answer, tally: Tally) -> None:
        first = tally.texts
        with reporting(self._targets.output):
            self._write_results(found, first)
        for index in sorted(found.bad):
            self._write_reject(found, index, first + index)
        tally.texts += len(found.texts)
        tally.rejected += len(found.bad)
        tally.empty_texts += found.texts.count("") - sum(not found.texts[i] for i in found.bad)
        tally.rows += len(found.results.values)
        tally.usage.tokens += found.usage.tokens
        tally.usage.truncated += found.usage.truncated
        if self._journal:
            with reporting(self._targets.output):
                self._journal.note(found.records, found.texts, tally, self._encoder.settle)

    def finish(self, tally: Tally) -> None:
        self._watch.check()
        with reporting(self._targets.output):
            self._encoder.finish()
            if self._journal:
                self._journal.sync()
        if self._journal and self._rejects:
            with reporting(self._targets.rejects):
                self._journal.files["rejects"].seek(0)
                shutil.copyfileobj(self._journal.files["rejects"], self._rejects)
        if self._listing:
            parts = self._source.parts
            ends = [*(part.first_row for part in parts[1:]), tally.texts]
            with reporting(self._targets.listing):
                for (first, name, _), end in zip(parts, ends, strict=True):
                    _write_line(self._listing, file=name, first_row=first, rows=end - first)

    def _write_results(self, found: Answer, first: int) -> None:
        source, count = self._source, len(found.texts)
        while self.is_rejecting or not found.bad:
            results = replace(found.results, files=source.files_of(first, count))
            if found.bad and self._targets.is_array:
                results = results.with_gaps_filled(count)
            try:
                self._encoder.write(results, first, found.ids() if source.has_ids else None)
            except TextError as error:  # an id that the format cannot hold
                found.refuse(error.index, error)
                found.results = found.results.without(error.index)
            else:
                return
        [(index, cause)] = found.bad.items()
        raise source.origin_of(first + index).error(found.records[index][2], cause)

    def _write_reject(self, found: Answer, index: int, row: int) -> None:
        assert self._rejects is not None
        raw, id_, line = found.records[index]
        known = {"id": id_} if self._source.has_ids and not isinstance(id_, Bad) else {}
        place = {"line": line} if self._source.origin_of(row).unit else {}
        fields = {"file": self._source.name_of(row), **place, "row": row, **known}
        file = self._journal.files["rejects"] if self._journal else self._rejects
        with reporting(self._targets.output if self._journal else self._targets.rejects):
            _write_line(file, **fields, cause=found.bad[index], raw=raw)


def _write_line(file: BinaryIO, /, **fields: Any) -> None:
    """In ASCII, since a bad row may hold half of a surrogate pair."""
    file.write(json.dumps(fields, default=as_text, separators=(",", ":")).encode() + b"\n")
