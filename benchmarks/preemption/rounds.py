"""What a round is to do, and what it gives back: plain data that passes between processes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import BenchmarkError
from benchmarks.results import Figure

SETTLING = 0.15  # seconds at the start of a round that are not timed
_LEAST_OVERLAP = 0.95

Window = tuple[float, float]  # `time.monotonic` is the same clock in every process


class Served(NamedTuple):
    size: str
    plan: str
    has_gpu: bool = True


class Job(NamedTuple):
    """Bulk embedding by `model`, or training if there is none."""

    host: str  # the name of its worker
    model: Served | None = None
    priority: str = "offline"
    doubtful: bool = False  # its texts go through `tokenizers`, in a helper process


@dataclass
class Asked:
    latency: NDArray[np.float64]
    lateness: NDArray[np.float64]
    window: Window  # from the first timed arrival to the last
    check: Figure
    # These count the settling too.
    routes: Counter[str]
    suspensions: int
    suspended: float
    yields: list[float]


@dataclass
class Worked:
    began: float
    finished: list[tuple[float, int]]  # when each batch or step ended, and its tokens or 1
    check: Figure = field(default_factory=Figure)
    losses: list[float] = field(default_factory=list)

    def within(self, window: Window) -> tuple[float, float]:
        """The work done and the seconds taken. A batch that crosses an edge counts in part."""
        times, amounts = np.array([(self.began, 0), *sorted(self.finished)]).T
        start, end = max(window[0], times[0]), min(window[1], times[-1])
        if end - start <= _LEAST_OVERLAP * (window[1] - window[0]):
            raise BenchmarkError("the job did not run for all of the time that was measured")
        before, after = np.interp([start, end], times, amounts.cumsum())
        return float(after - before), float(end - start)
