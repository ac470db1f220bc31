"""Figures, targets, and whether the one meets the other: plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# These catch a wrong contestant. crosslane's own, tighter bounds are held by its tests.
COSINE_FLOORS = {"fp32": 0.9999, "bf16": 0.999, "fp16": 0.999, "int8": 0.9, "fp8": 0.9}


class Key(NamedTuple):
    work: str
    model: str
    contestant: str


class Unit(StrEnum):
    SECONDS = "s"
    SECONDS_PER_TOKEN = "s/token"
    SECONDS_PER_IMAGE = "s/image"
    BYTES = "bytes"
    SHARE = "share"
    PER_SECOND = "1/s"


@dataclass
class Figure:
    """A median, or the problem that there is in place of one. Less is better, but for a FLOOR."""

    cost: float | None = None
    unit: Unit = Unit.SECONDS
    rounds: list[float] = field(default_factory=list)  # the median of each round
    setting: str = ""
    trials: dict[str, float | str] = field(default_factory=dict)  # each setting's cost or error
    cosine: float | None = None
    problem: str | None = None


class Rule(StrEnum):
    SPEEDUP = "speedup"  # the best rival's cost over ours is at least the bound
    GROWTH = "growth"  # our cost over the rival's is at most the bound
    CEILING = "ceiling"  # our cost is at most the bound
    FLOOR = "floor"  # our figure, a rate or a share, is at least the bound


@dataclass(frozen=True)
class Verdict:
    outcome: str  # met, missed, incomplete or not measured
    value: float | None = None
    rival: Key | None = None


@dataclass(frozen=True)
class Target:
    ours: Key
    rule: Rule
    bound: float
    rivals: tuple[Key, ...] = ()
    unit: Unit = Unit.SECONDS  # of a ceiling or a floor

    def judge(self, figures: Mapping[Key, Figure]) -> Verdict:
        """With a rival absent, a target can be missed but not met."""
        costs = {
            key: figure.cost
            for key, figure in figures.items()
            if figure.cost is not None and figure.problem is None
        }
        present = [key for key in self.rivals if key in costs]
        if self.ours not in costs or (self.rivals and not present):
            return Verdict("not measured")
        ours = costs[self.ours]
        if self.rule is Rule.CEILING:
            return Verdict("met" if ours <= self.bound else "missed", ours)
        if self.rule is Rule.FLOOR:
            return Verdict("met" if ours >= self.bound else "missed", ours)
        rival = min(present, key=costs.__getitem__)
        value = costs[rival] / ours if self.rule is Rule.SPEEDUP else ours / costs[rival]
        if value < self.bound if self.rule is Rule.SPEEDUP else value > self.bound:
            return Verdict("missed", value, rival)
        return Verdict("met" if len(present) == len(self.rivals) else "incomplete", value, rival)


def verify(
    vectors: NDArray[np.float32], reference: NDArray[np.float32], precision: str
) -> tuple[float | None, str | None]:
    """The lowest cosine with the reference's unit vectors, and what is wrong, if anything."""
    if vectors.shape != reference.shape:
        return None, f"wrong vectors: their shape is {vectors.shape}, not {reference.shape}"
    norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    if not np.allclose(norms, 1, atol=0.02):
        return None, "wrong vectors: they are not finite and of unit length"
    cosines = (vectors / norms) @ reference.T
    lowest = float(cosines.diagonal().min())
    if lowest < COSINE_FLOORS[precision]:
        return lowest, f"wrong vectors: a cosine is below {COSINE_FLOORS[precision]}"
    # A random model's vectors lie so close together that a floor alone would miss a mix-up.
    if (cosines.argmax(axis=1) != np.arange(len(cosines))).any():
        return lowest, "wrong vectors: one is nearer to another text's than to its own"
    return lowest, None
