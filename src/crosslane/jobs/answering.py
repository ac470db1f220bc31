"""Gets a block's results from a worker, and finds which of its records can have none."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from crosslane.engine import Usage
from crosslane.errors import TextError
from crosslane.jobs.reading import Bad, Noun, Record
from crosslane.jobs.results import Results
from crosslane.jobs.workers import Worker


@dataclass
class Answer:
    """A block, and what became of it."""

    records: list[Record]
    texts: list[str]
    noun: Noun = "text"
    results: Results = field(init=False)  # of the records that are not in `bad`
    bad: dict[int, str] = field(default_factory=dict)  # causes, by index in the block
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    def ids(self) -> list[Any]:
        ids = [id_ for _, id_, _ in self.records]
        for index in self.bad:
            ids[index] = None
        return ids

    def refuse(self, index: int, error: TextError) -> None:
        self.bad[index] = f"the {self.noun} {error.reason}"


def answer(worker: Worker, records: list[Record], rejecting: bool) -> Answer:
    """Unless `rejecting`, it gives up at the first bad record, and there are no results."""
    started = time.perf_counter()
    found = Answer(records, [text for text, _, _ in records], worker.about.noun)
    if rejecting:
        found.bad = {i: id_.cause for i, (_, id_, _) in enumerate(records) if type(id_) is Bad}
        good = [index for index in range(len(records)) if index not in found.bad]
        parts = list(_around_refusals(worker, found, good))
        found.results = _joined(parts) if parts else worker([], found.usage)
    else:
        try:
            found.results = worker(found.texts, found.usage)
        except TextError as error:
            found.refuse(error.index, error)
    found.seconds = time.perf_counter() - started
    return found


def _around_refusals(worker: Worker, found: Answer, indexes: list[int]) -> Iterator[Results]:
    """A call names one bad text. Halving the rest keeps many from costing a whole block each."""
    if not indexes:
        return
    try:
        results = worker([found.texts[index] for index in indexes], found.usage)
    except TextError as error:
        found.refuse(indexes.pop(error.index), error)
    else:
        yield replace(results, index=np.array(indexes)[results.index])
        return
    half = len(indexes) // 2
    yield from _around_refusals(worker, found, indexes[:half])
    yield from _around_refusals(worker, found, indexes[half:])


def _joined(parts: Sequence[Results]) -> Results:
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]),
        index=np.concatenate([part.index for part in parts]),
        spans={key: np.concatenate([part.spans[key] for part in parts]) for key in parts[0].spans},
    )
