"""The device tracks of a `crosslane.trace`."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import crosslane


class Span(NamedTuple):
    device: str
    plan: str
    start: float  # on the clock of `time.monotonic`, to within the opening of a file
    seconds: float


@contextmanager
def tracing() -> Iterator[list[Span]]:
    """The list is filled as the block ends."""
    spans: list[Span] = []
    with TemporaryDirectory() as folder:
        with crosslane.trace(path := Path(folder, "trace.json")):
            origin = time.monotonic()
            yield spans
        spans += device_spans(json.loads(path.read_text()), origin)


def device_spans(events: list[dict[str, Any]], origin: float) -> list[Span]:
    """The callers' batches, in order. Probes are left out."""
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = (
        Span(names[e["pid"], e["tid"]], e["args"]["plan"], origin + e["ts"] / 1e6, e["dur"] / 1e6)
        for e in events
        if e["ph"] == "X" and names[e["pid"], None] == "devices" and e["args"]["requests"]
    )
    return sorted(spans, key=lambda span: span.start)


def busy_seconds(spans: Iterable[Span], device: str) -> float:
    """A track's spans never overlap."""
    return sum(span.seconds for span in spans if span.device == device)
