"""A request once it is parsed: what to run, and how its results become the reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosslane.program import Batch, Floats, Ints
from crosslane.program._rows import deliver
from crosslane.server.catalog import Catalog
from crosslane.server.generation.order import Order

Render = Callable[[Floats], bytes]  # it must be picklable


@dataclass(slots=True)
class Ending:
    """From a lane's rows to the reply."""

    model: str
    width: int
    normalize: bool
    render: Render
    offsets: Ints | None  # where each input's rows start, if it has more than one
    first: int = 0  # of the lane's columns

    def __call__(self, catalog: Catalog, parts: Sequence[Floats]) -> bytes:
        rows, at = np.empty((sum(map(len, parts)), self.width), np.float32), 0
        for part in parts:
            if self.first:
                part = np.ascontiguousarray(part[:, self.first :])
            if (bad := deliver(part, rows, at, self.normalize)) is not None:
                if self.offsets is not None:
                    bad = int(np.searchsorted(self.offsets, bad, side="right")) - 1
                raise catalog.encoders[self.model].not_finite(bad)
            at += len(part)
        return self.render(rows)


@dataclass(slots=True)
class Job:
    model: str
    offline: bool
    inputs: int
    characters: int
    truncated: int
    batch: Batch | None  # none, if the reply needs no device
    by_token: bool  # it wants a row for each token, not for each sequence
    numbers: int  # that the device will give back
    finish: Callable[[Catalog, Sequence[Any]], bytes | memoryview]  # given rows, or transcripts
    order: Order | None = None  # in place of a batch, if it generates


@dataclass(slots=True)
class Answer:
    """A reply that is ready as soon as its request is parsed."""

    reply: bytes | memoryview

    def __call__(self, _catalog: Catalog, _parts: Sequence[Floats]) -> bytes | memoryview:
        return self.reply
