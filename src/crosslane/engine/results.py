"""What a call gives back, beside plain arrays."""

from dataclasses import dataclass
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Floats

_USAGE_LOCK = Lock()  # threads, and models, may share one Usage


@dataclass
class Usage:
    """Running totals. A call that is given one adds to it, unless the call fails."""

    tokens: int = 0  # that the model ran, special tokens, prompts and generated ones included
    truncated: int = 0  # texts, or query and document pairs, that were cut


def add_usage(usage: Usage | None, tokens: int, truncated: int) -> None:
    if usage is not None:
        with _USAGE_LOCK:
            usage.tokens += tokens
            usage.truncated += truncated


@dataclass(frozen=True, eq=False)
class Chunks:
    """Row i of `vectors` is the embedding of `texts[index[i]][start[i]:end[i]]`."""

    vectors: Floats
    index: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Ranking:
    """The best documents, best first: `documents[index[i]]` has the score `scores[i]`."""

    index: NDArray[np.int64]
    scores: Floats


@dataclass(frozen=True)
class LaneStatus:
    device: str
    precision: str
    problem: str | None  # why it is out of use
    delay: float  # the seconds by which other work on the device has lately held a batch up
    # Of all this process's models on the device.
    suspensions: int  # how often online work has stopped offline work
    suspended: float  # for how many seconds in all
    time_to_yield: float | None  # the p99 of how long this process's offline work took to stop


@dataclass(frozen=True)
class Status:
    """How a model is doing, at one moment."""

    lanes: tuple[LaneStatus, ...]
    batches: dict[str, int]  # that each plan has run
    queued_tokens: int

    @property
    def degraded(self) -> bool:
        """A lane has failed, and is not back yet."""
        return any(lane.problem is not None for lane in self.lanes)
