"""A model's lanes and plans, once they are made."""

from dataclasses import dataclass

from crosslane.backends import Backend, Lane
from crosslane.engine.dispatch import ENGINE
from crosslane.engine.results import LaneStatus, Status
from crosslane.errors import OverloadError
from crosslane.scheduling import Plan


@dataclass(eq=False)
class Deployment:
    name: str
    backends: list[Backend]  # that have a lane; the main one first
    lanes: list[Lane]  # each whole Program before its parts
    plans: list[Plan]  # that the router chooses among
    fallbacks: list[Plan]  # that a forced plan gives way to if it fails
    losers: list[Plan]  # that no load could favour, if they were kept to be timed
    max_queue: int

    def __post_init__(self) -> None:
        self.every_plan = [*self.plans, *self.fallbacks, *self.losers]
        self.max_tokens = max(plan.max_tokens for plan in self.plans)
        self.max_sequences = max(plan.max_sequences for plan in self.plans)
        self.check = self.lanes[0].check

    def __del__(self) -> None:
        # Probes would keep a failed plan's lanes alive. A finalizer cannot take the engine's lock.
        for plan in self.every_plan:
            plan.retired = True

    def queued_tokens(self) -> int:
        tokens = 0
        for plan in self.every_plan:
            tokens += plan.queued_tokens
        return tokens

    def admit(self) -> None:
        if (tokens := self.queued_tokens()) >= self.max_queue:
            raise OverloadError(
                f"{self.name} is overloaded: {tokens:,} tokens are waiting, and max_queue is "
                f"{self.max_queue:,}; try again later, or make fewer calls at once"
            )

    def status(self) -> Status:
        lanes = []
        for backend in self.backends:
            station = ENGINE.station(backend)
            faults = (
                plan.fault
                for plan in self.every_plan
                # A mixed plan's fault is put down to its GPU.
                if station.name == plan.name or station.name in set(plan.name.split("+")) - {"cpu"}
            )
            problem = next(filter(None, faults), None)
            lanes.append(
                LaneStatus(backend.device, backend.precision, problem, station.contention.delay)
            )
        batches = {plan.name: plan.batches for plan in self.every_plan}
        return Status(tuple(lanes), batches, self.queued_tokens())

    def close(self) -> None:
        for lane in reversed(self.lanes):
            lane.close()
        ENGINE.retire(self.every_plan)
