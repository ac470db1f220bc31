"""How long a lane takes over a batch: a calibrated curve for its compute, and one for its link.

The *link* is all that is not compute: staging, copies, the launch, and collecting the result. A
lone batch takes the sum of the two. In a stream of batches they overlap, and the larger counts.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from crosslane.program import Attention, Program, Rows, Timing

# A device that has been idle for longer has parked its threads or lowered its clocks.
IDLE_SECONDS = 0.001

_WINDOW = 5  # a correction is the median of this many timings, so that two strays do nothing
_CORRECTION_LIFE = 10.0  # seconds. A lane that a bad spell has priced out is then tried again.
_MEMO_LIFE = 0.1  # seconds that an estimate is reused for, if nothing is learned meanwhile
_LESSON_GAP = 0.001  # seconds. Learning from every query would add a twentieth to the shortest.
_ATTENTION_SLOWNESS = 2  # per operation, against a Linear
_GUESSED_FLOPS = 1e11

Points = tuple[tuple[float, float], ...]  # sizes that rise, each with its seconds


@dataclass(frozen=True)
class Shape:
    """Turns a batch's counts into the work that a lane does, and the bytes that cross its link."""

    padded: Callable[[int], int]
    flops: int  # for each token, in the multiplies by weights
    attention: float  # a token's extra work, for each token in its sequence
    token_bytes: int
    sequence_bytes: int

    @classmethod
    def of(cls, program: Program, padded: Callable[[int], int]) -> Self:
        on_tokens = [op for op in program.ops if op.out.rows is Rows.TOKENS]
        flops = round(2 * sum(map(program.products, program.ops)))
        # A causal token sees half of its sequence. Windows are left to the live corrections.
        attentions = (op for op in on_tokens if isinstance(op, Attention))
        attention = sum((2 if op.ahead == 0 else 4) * op.out.width for op in attentions)
        token_bytes, sequence_bytes = 12, 4 + (program.form.bytes if program.form else 0)
        for value in filter(None, (program.input, program.output)):
            if value.rows is Rows.TOKENS:
                token_bytes += 4 * value.width
            else:
                sequence_bytes += 4 * value.width * value.pixels
        share = _ATTENTION_SLOWNESS * attention / max(flops, 1)
        return cls(padded, flops, share, token_bytes, sequence_bytes)

    def sizes(self, tokens: int, sequences: int) -> tuple[float, float]:
        work = self.padded(tokens) + self.attention * tokens * tokens / sequences
        return work, self.token_bytes * tokens + self.sequence_bytes * sequences


@dataclass(frozen=True)
class Profile:
    """What calibration measured on one lane."""

    compute: Points
    link: Points
    wake: float  # what a batch takes beyond those, on an idle device

    @classmethod
    def guess(cls, shape: Shape) -> Self:
        """For a lane with no rival, which is not worth a wait. Live timings soon replace it."""
        each = max(shape.flops, 1e5) / _GUESSED_FLOPS
        compute = tuple((4.0**i, each * 4**i) for i in range(2, 9))
        return cls(compute, tuple((16.0**i, 1e-5 + 1e-10 * 16**i) for i in range(2, 7)), 0.0)


class _Recent:
    """The median of the last few values, or a default once they are old."""

    __slots__ = ("_default", "_until", "_value", "_values")

    def __init__(self, default: float) -> None:
        self._default = self._value = default
        self._values: list[float] = []
        self._until = float("-inf")

    def get(self, now: float) -> float:
        return self._value if now < self._until else self._default

    def add(self, value: float, now: float) -> None:
        earlier = self._values[1:] if now < self._until else [self._default] * (_WINDOW - 1)
        self._values = [*earlier, value]
        self._value, self._until = sorted(self._values)[_WINDOW // 2], now + _CORRECTION_LIFE


class _Curve:
    """Straight between its points, level before them and proportional after.

    Each stretch has its own live correction, because caches and clocks treat sizes unalike.
    """

    def __init__(self, points: Points) -> None:
        self._sizes = [size for size, _ in points]
        self._lines = [(points[0][1], 0.0)]
        for (x0, y0), (x1, y1) in pairwise(points):
            slope = (y1 - y0) / (x1 - x0)
            self._lines.append((y0 - slope * x0, slope))
        self._lines.append((0.0, points[-1][1] / points[-1][0]))
        self._factors = [_Recent(1.0) for _ in self._lines]

    def at(self, size: float, now: float) -> float:
        index = bisect_left(self._sizes, size)
        base, slope = self._lines[index]
        return (base + slope * size) * self._factors[index].get(now)

    def correct(self, size: float, seconds: float, now: float) -> None:
        index = bisect_left(self._sizes, size)
        base, slope = self._lines[index]
        self._factors[index].add(seconds / (base + slope * size), now)


class Cost:
    """A lane's Profile, corrected by the batches that it has run lately."""

    def __init__(self, shape: Shape, profile: Profile) -> None:
        self._shape = shape
        self._compute, self._link = _Curve(profile.compute), _Curve(profile.link)
        self.wake = _Recent(profile.wake)
        self._known: dict[tuple[int, int], tuple[float, float]] = {}
        self._known_until = self._learned_at = float("-inf")

    def estimate(self, tokens: int, sequences: int, now: float) -> tuple[float, float]:
        """Seconds of compute, and of link."""
        key = tokens, sequences
        if now >= self._known_until:
            self._known, self._known_until = {}, now + _MEMO_LIFE
        elif key in self._known:
            return self._known[key]
        work, traffic = self._shape.sizes(tokens, sequences)
        self._known[key] = seconds = self._compute.at(work, now), self._link.at(traffic, now)
        return seconds

    def observe(self, tokens: int, sequences: int, timing: Timing, free_since: float) -> float:
        """Learn from a batch. `free_since` is when the device ended our batch before it.

        Returns how long the device kept this one waiting, beyond what its link explains.
        """
        called, launched, started, ended, now = timing
        waited = max(0.0, started - max(launched, free_since))
        if 0 < now - self._learned_at < _LESSON_GAP:
            return max(0.0, waited - self.estimate(tokens, sequences, now)[1])
        self._learned_at = now
        self._known.clear()
        work, traffic = self._shape.sizes(tokens, sequences)
        link = self._link.at(traffic, now)
        held_up = max(0.0, waited - link)
        outside = (launched - called) + (now - ended) + (0.0 if held_up else waited)
        if called - free_since > IDLE_SECONDS:
            expected = self._compute.at(work, now) + link
            if expected < 10 * IDLE_SECONDS:  # a longer run hides its waking
                self.wake.add(max(0.0, ended - started + outside - expected), now)
                if ended - started + outside > expected:
                    return held_up
        self._compute.correct(work, ended - started, now)
        if not held_up:
            self._link.correct(traffic, outside, now)
        return held_up
