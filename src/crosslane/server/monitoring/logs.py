"""The log: one JSON object a line, on stderr, written by a thread so that no caller waits."""

import json
import os
import select
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Self

import orjson

from crosslane.server.monitoring.messages import capturing, described
from crosslane.server.record import Record

MAX_WAITING = 2**14  # lines
_KEPT_FOR_EVENTS = 1024  # more, so that a flood of requests does not cost a warning
_PERIOD = 0.2  # seconds between looks for requests' lines
_BATCH = 10  # lines. They take about 50 µs to format, and fit in a pipe's atomic write.
_PAUSE = 0.0001  # between batches. A write alone is over before a waiting thread has the GIL.
_PATIENCE = 2.0  # seconds, for the last lines

_Fields = dict[str, object]


class Log:
    """Any thread may add to it. It writes, and stands in for `logging`, inside `with`."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            # If stderr was closed at the start, its number may by now be a client's socket.
            descriptor = -1 if sys.__stderr__ is None else 2
        self._descriptor = descriptor
        self._waiting: deque[tuple[float, Record | _Fields]] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a signal handler
        self._thread = Thread(target=self._serve, name="crosslane log", daemon=True)
        self._capture = ExitStack()
        self._ending = False
        self._torn = False  # a write failed in the middle of a line
        self._refused = self._unwritten = self._reported = 0  # lines

    def __enter__(self) -> Self:
        self._thread.start()
        self._capture.enter_context(capturing(self.event))
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.close()
        self._ending = True
        self._bell.put(None)
        self._thread.join(_PATIENCE)

    def event(self, name: str, /, level: str = "info", **fields: object) -> None:
        if len(self._waiting) >= MAX_WAITING + _KEPT_FOR_EVENTS:
            self._refused += 1
            return
        self._waiting.append((time.time(), {"level": level, "event": name, **fields}))
        if self._bell.empty():
            self._bell.put(None)

    def request(self, record: Record) -> None:
        """The record is read later, so it must be complete."""
        if len(self._waiting) >= MAX_WAITING:
            self._refused += 1
        else:
            self._waiting.append((time.time(), record))

    def crash(self, record_id: str, error: BaseException) -> None:
        self.event("crash", "error", id=record_id, **described(error))

    def _serve(self) -> None:
        waiting, is_last = self._waiting, False
        while not is_last:
            with suppress(Empty):
                self._bell.get(timeout=_PERIOD)
            is_last = self._ending
            # Not until it is empty, or steady traffic would keep this awake for every request.
            for left in range(len(waiting), 0, -_BATCH):
                lines = [_line(*waiting.popleft()) for _ in range(min(left, _BATCH))]
                self._unwritten += self._write(b"".join(lines))
                time.sleep(_PAUSE)
            if dropped := self._refused + self._unwritten - self._reported:
                report: _Fields = {"level": "warning", "event": "dropped", "lines": dropped}
                if not self._write(_line(time.time(), report)):
                    self._reported += dropped

    def _write(self, lines: bytes) -> int:
        """Returns how many were lost. It avoids `sys.stderr`, whose lock would hang the exit."""
        rest = b"\n" + lines if self._torn else lines
        while rest:
            try:
                written = os.write(self._descriptor, rest)
            except BlockingIOError:
                room = select.poll()
                room.register(self._descriptor, select.POLLOUT)
                room.poll()
            except OSError:
                return min(rest.count(b"\n"), lines.count(b"\n"))
            else:
                self._torn, rest = not rest.endswith(b"\n", 0, written), rest[written:]
        return 0


def _line(when: float, entry: Record | _Fields) -> bytes:
    stamp = datetime.fromtimestamp(when, UTC)
    fields = {"time": stamp, **(_of_request(entry) if isinstance(entry, Record) else entry)}
    try:
        return orjson.dumps(fields, str, orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE)
    except TypeError:  # such as a lone surrogate, from a path that is not UTF-8
        fields["time"] = stamp.isoformat().replace("+00:00", "Z")
        return json.dumps(fields, default=str, skipkeys=True).encode() + b"\n"


def _of_request(record: Record) -> _Fields:
    return {
        "level": "error" if record.status >= 500 else "info",
        "event": "request",
        "id": record.id,
        "route": record.route,
        "model": record.model,
        "priority": record.priority,
        "lane": record.lane,
        "status": record.status,
        "fault": record.fault,
        "bytes": record.size,
        "inputs": record.inputs,
        "characters": record.characters,
        "tokens": record.tokens,
        **({} if record.generated is None else {"generated": record.generated}),
        "truncated": record.truncated,
        "tokenize_ms": round(record.tokenizing * 1e6) / 1e3,
        "queue_ms": round(record.queueing * 1e6) / 1e3,
        "compute_ms": round(record.computing * 1e6) / 1e3,
        "total_ms": round(record.total * 1e6) / 1e3,
    }
