"""Saves a job's progress as it goes, and picks it up again.

The data files only grow. A save syncs them, and only then stores their sizes. So whatever ends a
job, the state describes bytes that are on the disk, and the next run cuts off the rest.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from crosslane.engine import Usage
from crosslane.errors import OutputError
from crosslane.jobs.blocks import Blocks
from crosslane.jobs.reading import Record, Source, SourceError
from crosslane.jobs.resuming import changes
from crosslane.jobs.resuming import state as stored
from crosslane.jobs.resuming.state import State, Unusable
from crosslane.jobs.resuming.workspace import holding_workspace, short_digest
from crosslane.jobs.tally import Tally
from crosslane.jobs.workers import About
from crosslane.jobs.writing import destination
from crosslane.jobs.writing.destination import reporting, sync_folder

SAVE_SECONDS = 3.0  # also the length of a job that is too small to leave anything behind

_DATA = ("output", "rejects", "footers")
_log = logging.getLogger(__name__)


@contextmanager
def open_journal(
    path: Path, source: Source, options: changes.Options, rejecting: bool, restart: bool
) -> Iterator["Journal"]:
    """If the block succeeds, the data file `output` becomes `path`."""
    with ExitStack() as stack:
        try:
            with reporting(path):
                folder = stack.enter_context(holding_workspace(path))
                # A state with no output is left by a kill just after the output's rename.
                saved = None if restart else stored.load_state(folder)
                if not (folder / "output").exists():
                    (folder / stored.STATE).unlink(missing_ok=True)
                    saved = None
                if saved:
                    changes.check_options(saved, options, rejecting)
                journal = Journal(stack, path, folder, source, options, saved)
            try:
                yield journal
                with reporting(path):
                    journal.publish()
            except BaseException as error:
                journal.stop(at_bad_row=isinstance(error, SourceError))
                raise
        except Unusable as error:
            other = f"{error.way_out}, or " if error.way_out else ""
            raise OutputError(
                f"cannot resume {path}: {error.cause}; {other}add --restart to drop the saved work"
            ) from None


class Journal:
    def __init__(
        self,
        stack: ExitStack,
        path: Path,
        folder: Path,
        source: Source,
        options: changes.Options,
        saved: State | None,
    ) -> None:
        self._path, self._folder, self._source, self._options = path, folder, source, options
        self._saved, self._has_begun = saved, False
        self.tag = short_digest(folder)  # names temporary files, which the next run then reuses
        self.files: dict[str, BinaryIO] = {
            name: stack.enter_context(destination.open_in_place(folder / name)) for name in _DATA
        }
        self._saver = stack.enter_context(ThreadPoolExecutor(1, "crosslane-saver"))
        self._saving: Future[None] | None = None
        self._records = changes.RecordsDigest(source)
        self._inputs_are_stored = False

    def begin(self, about: About) -> Tally:
        """Nothing that was saved is changed unless it all checks out."""
        self._about, saved, tally = about, self._saved, Tally()
        if saved:
            changes.check_model(saved, about)
        self._inputs = changes.digest_files(self._source)
        if saved:
            self._catch_up(saved)
            usage = Usage(tokens=saved.tokens, truncated=saved.truncated)
            counts = saved.texts, saved.empty_texts, saved.rows
            tally = Tally(*counts, usage=usage, rejected=saved.rejected, resumed=saved.texts)
        elif (self._folder / stored.STATE).exists():
            self._forget()
        for name, file in self.files.items():
            file.seek(file.truncate(saved.sizes[name] if saved else 0))
        self._has_begun, self._due = True, time.monotonic() + SAVE_SECONDS
        return tally

    def note(
        self, records: list[Record], texts: list[str], tally: Tally, settle: Callable[[], None]
    ) -> None:
        """A block has been written. `settle` has the encoder write out all that it holds."""
        if not self._inputs:
            return  # a pipe cannot be read again
        self._records.add(records, texts)
        if time.monotonic() < self._due or (self._saving and not self._saving.done()):
            return
        self._await_save()
        settle()
        for file in self.files.values():
            file.flush()
        state = State(
            version=stored.VERSION,
            options=self._options,
            model=self._about.digest,
            precision=self._about.precision,
            records=self._records.hex(),
            sizes={name: file.tell() for name, file in self.files.items()},
            texts=tally.texts,
            empty_texts=tally.empty_texts,
            rows=tally.rows,
            rejected=tally.rejected,
            tokens=tally.usage.tokens,
            truncated=tally.usage.truncated,
        )
        self._saving = self._saver.submit(self._save, state)  # the job does not wait for the disk
        self._due = time.monotonic() + SAVE_SECONDS

    def sync(self) -> None:
        self._await_save()
        output = self.files["output"]
        output.flush()
        with suppress(FileNotFoundError):
            destination.take_permissions(output, self._path.stat())
        os.fsync(output.fileno())

    def publish(self) -> None:
        target = self._path.resolve()  # a link stays a link
        (self._folder / "output").replace(target)
        self._saved = None
        sync_folder(target.parent)
        with suppress(OSError):
            self._forget()

    def stop(self, at_bad_row: bool) -> None:
        with suppress(OSError):
            self._await_save()
        if not (self._saved and self._has_begun):
            return
        if at_bad_row:
            self._saved.at_bad_row = True
            with suppress(OSError):
                stored.store(self._folder / stored.STATE, self._saved)
        noun = self._source.noun
        bad = "row" if noun == "text" else noun
        first = f"mend the {bad} or add --rejects, and " if at_bad_row else ""
        _log.warning(
            f"{self._path} is unfinished, with {self._saved.texts:,} {noun}s saved; "
            f"{first}run the command again to go on"
        )

    def _catch_up(self, saved: State) -> None:
        for name, file in self.files.items():
            if not 0 <= saved.sizes.get(name, -1) <= os.fstat(file.fileno()).st_size:
                raise stored.damaged(self._folder / name)
        if not (saved.at_bad_row and self._inputs):
            changes.check_files(stored.load_inputs(self._folder), self._inputs, self._source)
        elif self._source.noun == "image":  # the records' digest has only their names
            both = stored.load_inputs(self._folder), self._inputs
            before, now = (dict(islice(each.items(), max(saved.texts, 1))) for each in both)
            changes.check_files(before, now, self._source)
        blocks = Blocks(islice(self._source.records, max(saved.texts, 0)))
        for block in blocks:
            self._records.add(block, [text for text, _, _ in block])
            blocks.took(0)
        if self._records.hex() != saved.records:
            raise Unusable(
                f"the input has changed within the {saved.texts:,} records that are done",
                "undo that",
            )

    def _save(self, state: State) -> None:
        for name, file in self.files.items():
            if state.sizes[name]:
                os.fsync(file.fileno())
        if not self._inputs_are_stored:
            stored.store(self._folder / stored.INPUTS, self._inputs)
            sync_folder(self._folder.parent)
            self._inputs_are_stored = True
        stored.store(self._folder / stored.STATE, state)
        self._saved = state

    def _await_save(self) -> None:
        """A failed sync ends the job: a second one could succeed though the bytes are lost."""
        if self._saving:
            self._saving.result()

    def _forget(self) -> None:
        (self._folder / stored.STATE).unlink(missing_ok=True)
        sync_folder(self._folder)
