"""A timeline of the engine's work, in the Trace Event format that Perfetto opens.

Each device has a track of its compute, and each thread a track of what it does on the host.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock, current_thread
from typing import TextIO

from crosslane.errors import InputError, OutputError
from crosslane.program import Batch, Timing
from crosslane.scheduling import Run, Station

_DEVICES, _THREADS = 1, 2  # the two groups of tracks


class _Timeline:
    """Events go straight to the file, so a long trace takes no memory."""

    def __init__(self, file: TextIO) -> None:
        self._file: TextIO | None = file
        self._lock = Lock()
        self._origin = time.monotonic()
        self._tracks: dict[object, tuple[int, float]] = {}  # its number, and its last span's end
        self._separator = "[\n"
        self._error: OSError | None = None
        for group, name in ((_DEVICES, "devices"), (_THREADS, "host threads")):
            self._write(ph="M", name="process_name", pid=group, args={"name": name})

    def add_tokenizing(self, began: float, batch: Batch) -> None:
        name, inputs = ("tokenize", "texts") if batch.items is None else ("decode", "images")
        counts = {"tokens": batch.token_count, inputs: batch.sequence_count}
        with self._lock:
            self._host_span(name, began, time.monotonic(), counts)

    def add_run(self, run: Run, timing: Timing) -> None:
        called = timing.called
        oldest = min((piece.request.submitted for piece in run.pieces), default=called)
        facts = {
            "plan": run.plan.name,
            "tokens": run.tokens,
            "texts": run.sequences,
            "requests": len(run.pieces),
            "queued_ms": round(1e3 * (called - oldest), 3),
        }
        name = f"{run.tokens:,} tokens" if run.pieces else "probe"
        self._add(run.stage.station, name, timing, facts)

    def add_step(self, station: Station, step: Batch, timing: Timing) -> None:
        facts = {"tokens": step.token_count, "texts": step.sequence_count}
        self._add(station, f"{step.token_count:,} tokens", timing, facts)

    def _add(self, station: Station, name: str, timing: Timing, facts: object) -> None:
        called, launched, started, ended, returned = timing
        with self._lock:
            self._span(_DEVICES, station, station.name, name, started, ended, facts)
            self._host_span("stage", called, launched, {})
            self._host_span("copy in, and wait for a turn", launched, started, {})
            self._host_span(f"compute on {station.name}", started, ended, facts)
            self._host_span("copy out, and collect", ended, returned, {})

    def close(self) -> None:
        with self._lock:
            file, self._file = self._file, None
        assert file is not None
        with file:
            file.write("\n]\n")
        if self._error is not None:
            raise self._error

    def _host_span(self, name: str, start: float, end: float, facts: object) -> None:
        thread = current_thread()
        self._span(_THREADS, thread.ident, thread.name, name, start, end, facts)

    def _span(
        self,
        group: int,
        key: object,
        track: str,
        name: str,
        start: float,
        end: float,
        facts: object,
    ) -> None:
        if key not in self._tracks:
            self._tracks[key] = len(self._tracks) + 10, self._origin
            place = {"pid": group, "tid": self._tracks[key][0]}
            self._write(ph="M", name="thread_name", **place, args={"name": track})
        number, last_end = self._tracks[key]
        if group == _DEVICES and start < end <= last_end:  # the other port reported first
            self._span(group, (key,), track, name, start, end, facts)
            return
        # A GPU's times are a few microseconds out, and a viewer drops spans that overlap.
        begin, finish = (int(1e9 * (t - self._origin)) for t in (max(start, last_end), end))
        if finish > begin + 1:
            self._tracks[key] = number, end
            times = {"ts": begin / 1e3, "dur": (finish - begin - 1) / 1e3}
            self._write(ph="X", name=name, pid=group, tid=number, **times, args=facts)

    def _write(self, **event: object) -> None:
        """A full disk must not fail the batch that is being traced."""
        if self._file is not None and self._error is None:
            try:
                self._file.write(self._separator + json.dumps(event))
            except OSError as error:
                self._error = error
            self._separator = ",\n"


current: _Timeline | None = None
_starting = Lock()


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a timeline of every model's work inside the block. It holds counts, but no text."""
    global current
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the trace's path must be a string or a Path, not {type(path).__name__}")
    if "\0" in str(path):
        raise InputError("the trace's path holds a NUL character; choose another")
    with _starting, _reporting(path):
        if current is not None:
            raise InputError("a trace is already being written; end that one first")
        current = timeline = _Timeline(Path(path).open("w", encoding="utf-8"))  # noqa: SIM115
    try:
        yield
    finally:
        current = None
        with _reporting(path):
            timeline.close()


@contextmanager
def _reporting(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write the trace {os.fspath(path)}: {error.strerror}") from None


def _forget_in_child() -> None:
    global current
    current = None


os.register_at_fork(after_in_child=_forget_in_child)
