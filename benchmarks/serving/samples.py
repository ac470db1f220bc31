"""What the clients give back: plain data that passes between processes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.pipeline.rig import spread
from benchmarks.preemption.rounds import Window, Worked
from crosslane.program import Floats

Vectors = dict[str, Floats]  # by their texts


@dataclass
class Timed:
    latency: list[float]
    vectors: Vectors = field(default_factory=dict)  # of a few
    timings: list[dict[str, float]] = field(default_factory=list)  # the server's own
    lanes: Counter[str] = field(default_factory=Counter)
    # Of an open loop.
    lateness: list[float] = field(default_factory=list)
    window: Window = (0, 0)

    def stage(self, name: str) -> list[float]:
        return [timing[name] for timing in self.timings]


@dataclass
class Loaded:
    worked: Worked  # when each reply ended, and the tokens that the server counted
    vectors: Vectors  # of a few
    lanes: Counter[str]
    cpus: float  # that the clients kept busy
    cores: int  # that they were allowed


def pooled(rounds: Sequence[Timed]) -> Timed:
    whole = Timed([], few(each.vectors for each in rounds))
    for each in rounds:
        whole.latency += each.latency
        whole.timings += each.timings
        whole.lanes += each.lanes
        whole.lateness += each.lateness
    return whole


def few(groups: Iterable[Mapping[str, Floats]]) -> Vectors:
    """As many as are checked, from the first to the last."""
    items = [item for group in groups for item in group.items()]
    return dict(items[index] for index in spread(len(items)))


def ms(seconds: Sequence[float], percentile: float) -> str:
    return f"{1e3 * np.percentile(seconds, percentile):.3f}" if len(seconds) else ""
