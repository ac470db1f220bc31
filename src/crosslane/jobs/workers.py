"""What does a job's task: a model in this process, or a server's."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from crosslane.engine import Model, Usage
from crosslane.engine.images.model import ImageModel
from crosslane.jobs.reading import Noun
from crosslane.jobs.results import Results
from crosslane.jobs.tasks import Task

T = TypeVar("T")

# A call leaves a GPU idle as it starts and as it ends, so a third block covers for both at once.
_IN_FLIGHT = 3


@dataclass(frozen=True)
class About:
    """The model behind a worker."""

    digest: str
    precision: str
    max_length: int
    prompts: Mapping[str, str]
    labels: Sequence[str] = ()
    noun: Noun = "text"  # what it takes


class Worker(Protocol):
    about: About
    in_flight: int  # blocks that it should be given at once, through `launch`

    def __call__(self, texts: list[str], usage: Usage) -> Results:
        """A call that raises adds nothing to `usage`."""

    def launch(self, work: Callable[[], T]) -> Future[T]:
        """Start `work`, which calls this worker, on another thread."""

    def places(self) -> dict[str, str]:
        """Where the work was done, and in which precision."""

    def failures(self) -> dict[str, str]:
        """The devices that are out of use, and why."""


def noun_of(model: Model) -> Noun:
    return "image" if isinstance(model, ImageModel) else "text"


class Local:
    def __init__(self, model: Model, task: Task) -> None:
        self.model, self._task = model, task
        # On the CPU, reading and writing would only take cores from the model.
        self.in_flight = 1 if model.device == "cpu" else _IN_FLIGHT
        self._threads = ThreadPoolExecutor(self.in_flight, "crosslane-block")
        digest, noun = model._interface.digest, noun_of(model)
        self.about = About(
            digest, model.precision, model.max_length, model.prompts, model.labels, noun
        )

    def __call__(self, texts: list[str], usage: Usage) -> Results:
        return self._task(self.model, texts, usage)

    def launch(self, work: Callable[[], T]) -> Future[T]:
        return self._threads.submit(work)

    def close(self) -> None:
        """The model goes first, which ends the blocks in flight at their next batch."""
        self.model.close()
        self._threads.shutdown()

    def places(self) -> dict[str, str]:
        status = self.model.status()
        used = {name for plan, count in status.batches.items() if count for name in plan.split("+")}
        lanes = [lane for lane in status.lanes if lane.device in used] or status.lanes[:1]
        return {lane.device: lane.precision for lane in lanes}

    def failures(self) -> dict[str, str]:
        lanes = self.model.status().lanes
        return {lane.device: lane.problem for lane in lanes if lane.problem is not None}
