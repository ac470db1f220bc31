"""Runs contestants in turn on the same workload."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchmarks import BenchmarkError
from benchmarks.contestants import Contestant
from benchmarks.models import Checkpoint
from benchmarks.processes import Launcher
from benchmarks.results import Figure, Key, Unit, verify
from benchmarks.worker import Worker
from benchmarks.workloads import Kind, Workload

REFERENCE = Contestant("transformers", "cpu", "fp32")
_TRIAL_SHARE = 0.1  # of the time of a measurement, for each setting


@dataclass(frozen=True)
class Race:
    work: str
    model: str
    workload: Workload
    contestants: tuple[Contestant, ...]
    bulk_unit: Unit = Unit.SECONDS_PER_TOKEN

    def key(self, contestant: Contestant) -> Key:
        return Key(self.work, self.model, contestant.name)


class Track:
    """One worker for each model and contestant, which serves all of its races."""

    def __init__(
        self,
        launcher: Launcher,
        checkpoints: Mapping[str, Checkpoint],
        reference: Contestant = REFERENCE,
    ) -> None:
        self._reference = reference
        self._launcher = launcher
        self._checkpoints = checkpoints
        self._workers: dict[tuple[str, Contestant], Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.close()

    def load(self, races: list[Race]) -> None:
        """Get every worker ready, all at once."""
        works: dict[tuple[str, Contestant], list[Workload]] = defaultdict(list)
        for race in races:
            works[race.model, self._reference] = [Workload(Kind.BULK, [], 0)]
            for contestant in race.contestants:
                works[race.model, contestant].append(race.workload)
        for model, contestant in works:
            name = f"{model}-{contestant.device}-{contestant.name}"
            self._workers[model, contestant] = Worker(self._launcher, name)
        for (model, contestant), worker in self._workers.items():
            worker.send("load", contestant, self._checkpoints[model], works[model, contestant])
        for worker in self._workers.values():
            try:
                worker.receive()
            except BenchmarkError as error:
                worker.close(error)

    def run(self, race: Race, seconds: float, rounds: int) -> dict[Key, Figure]:
        """Tune and check each contestant, then time them in interleaved rounds."""
        work = race.workload
        unit = Unit.SECONDS if work.is_query else race.bulk_unit
        divisor = 1 if work.is_query else work.tokens
        figures = {contestant: Figure(unit=unit) for contestant in race.contestants}
        durations: dict[Contestant, list[float]] = defaultdict(list)
        try:
            reference = self._workers[race.model, self._reference].call("embed", work.checked_texts)
        except BenchmarkError as error:
            reference = error

        for contestant, figure in figures.items():
            with recording(figure):
                worker = self._workers[race.model, contestant]
                reply = worker.call("tune", work, seconds * _TRIAL_SHARE)
                figure.setting, figure.trials, vectors = reply
                check(figure, vectors, reference, contestant.precision)
        tuned = [contestant for contestant, figure in figures.items() if figure.setting]
        for contestant in tuned * rounds:
            figure = figures[contestant]
            with recording(figure):
                latest = self._workers[race.model, contestant].call("measure", seconds / rounds)
                durations[contestant] += latest
                figure.rounds.append(median(latest) / divisor)
                figure.cost = median(durations[contestant]) / divisor
        return {race.key(contestant): figure for contestant, figure in figures.items()}


@contextmanager
def recording(figure: Figure) -> Iterator[None]:
    """Keep a contestant's failure as its figure's problem, and go on with the others."""
    try:
        yield
    except BenchmarkError as error:
        figure.problem = str(error)


def check(
    figure: Figure,
    vectors: NDArray[np.float32],
    reference: NDArray[np.float32] | BenchmarkError,
    precision: str,
) -> None:
    if isinstance(reference, BenchmarkError):
        figure.problem = f"unchecked, as the fp32 reference failed: {reference}"
    else:
        figure.cosine, figure.problem = verify(vectors, reference, precision)
