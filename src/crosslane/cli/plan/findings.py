"""What a survey's rows show. Here, as in a plan's name, a GPU is any device but the CPU."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from crosslane.architectures.graph.imported import Account
from crosslane.engine.survey import Row

MIXED_KINDS = ("cpu+gpu", "gpu+cpu")


@dataclass(frozen=True)
class Crossover:
    """Where the CPU and the fastest GPU take the same time."""

    tokens: float
    seconds: float
    faster_above: str  # cpu or gpu


@dataclass(frozen=True)
class Report:
    model: str
    precisions: dict[str, str]  # by device
    rows: Sequence[Row]  # at least one, in rising order of size
    longest: float  # the predicted seconds beyond which a plan was not measured
    unit: str = "token"  # or image or sample: what each `tokens` counts
    graph: Account | None = None

    @property
    def plans(self) -> list[str]:
        """The CPU, each GPU, and then the mixed plans."""
        return sorted(self.rows[0].predicted, key=lambda plan: ("+" in plan, plan != "cpu"))

    def plans_of(self, kind: str) -> list[str]:
        return [plan for plan in self.plans if kind_of(plan) == kind]

    def cpu_and_gpu(self) -> list[tuple[float, float]]:
        """At each size, the seconds of the CPU and of the fastest GPU. Empty without both."""
        if "cpu" not in self.plans or not (gpus := self.plans_of("gpu")):
            return []
        return [(fastest(row, ["cpu"]), fastest(row, gpus)) for row in self.rows]

    def crossovers(self) -> list[Crossover]:
        """Between two sizes, a time is taken as a straight line on log-log axes."""
        found = []
        points = zip(self.rows, self.cpu_and_gpu(), strict=False)
        for (row, (cpu, gpu)), (next_row, (next_cpu, next_gpu)) in pairwise(points):
            if (gpu < cpu) != (next_gpu < next_cpu):
                lead, next_lead = math.log(cpu / gpu), math.log(next_cpu / next_gpu)
                share = lead / (lead - next_lead)
                tokens = _between(row.tokens, next_row.tokens, share)
                winner = "gpu" if next_gpu < next_cpu else "cpu"
                found.append(Crossover(tokens, _between(cpu, next_cpu, share), winner))
        return found

    def gpu_lead(self) -> float | None:
        """At the smallest size, the seconds by which a GPU may be held up and still win."""
        return next((cpu - gpu for cpu, gpu in self.cpu_and_gpu()), None)

    def mixing(self, kind: str) -> dict[int, float]:
        """By size, the time of the fastest plan of this kind over that of the fastest device."""
        if not (mixed := self.plans_of(kind)):
            return {}
        single = [plan for plan in self.plans if "+" not in plan]
        return {row.tokens: fastest(row, mixed) / fastest(row, single) for row in self.rows}

    def routing(self) -> dict[int, float]:
        """By size, the router's time over that of the fastest plan."""
        return {
            row.tokens: row.routed / min(row.measured.values())
            for row in self.rows
            if row.routed is not None
        }

    def median_error(self, plans: Iterable[str]) -> float | None:
        """Of their predictions, as a share of the measured time."""
        errors = [
            abs(row.predicted[plan] / row.measured[plan] - 1)
            for plan in plans
            for row in self.rows
            if plan in row.measured
        ]
        return median(errors) if errors else None

    @property
    def has_gaps(self) -> bool:
        return any(len(row.measured) < len(row.predicted) for row in self.rows)


def kind_of(plan: str) -> str:
    return "+".join(device if device == "cpu" else "gpu" for device in plan.split("+"))


def fastest(row: Row, plans: Iterable[str]) -> float:
    """A prediction stands in for a time that was not measured."""
    return min(row.measured.get(plan, row.predicted[plan]) for plan in plans)


def _between(first: float, second: float, share: float) -> float:
    return first * math.pow(second / first, share)
