"""A model's lanes and plans at one priority, once they are made."""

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
    offline: "Deployment | None"  # the same at that priority, unless this is it

    def __post_init__(self) -> None:
        self.every_plan = [*self.plans, *self.fallbacks, *self.losers]
        self.is_offline = self.offline is None
        # Calls are cut to the main device's batches.
        self.max_tokens, self.max_sequences = self.plans[0].max_tokens, self.plans[0].max_sequences
        self.check = self.lanes[0].check

    def __del__(self) -> None:
        # Probes would keep a failed plan's lanes alive. A finalizer cannot take the engine's lock.
        for plan in self.every_plan:
            plan.retired = True

    def at(self, offline: bool) -> "Deployment":
        return (offline and self.offline) or self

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
        offline = self.at(offline=True)
        plans = self.every_plan + offline.every_plan
        lanes = tuple(_lane_status(backend, plans) for backend in self.backends)
        used = self.every_plan + [plan for plan in offline.every_plan if plan.batches]
        batches = {plan.name: plan.batches for plan in used}
        return Status(lanes, batches, self.queued_tokens() + offline.queued_tokens())

    def close(self) -> None:
        if self.offline is not None:
            self.offline.close()
        for lane in reversed(self.lanes):
            lane.close()
        ENGINE.retire(self.every_plan)


def _lane_status(backend: Backend, plans: list[Plan]) -> LaneStatus:
    def is_to_blame(plan: Plan) -> bool:
        """A mixed plan's fault is put down to its GPU."""
        devices = plan.name.removesuffix(" offline").split("+")
        return devices == [backend.device] or backend.device in set(devices) - {"cpu"}

    faults = (plan.fault for plan in plans if plan.fault and is_to_blame(plan))
    return lane_status(backend, next(faults, None))


def lane_status(backend: Backend, problem: str | None) -> LaneStatus:
    gate, yields = backend.gate, sorted(backend.gate.yields())
    return LaneStatus(
        backend.device,
        backend.precision,
        problem,
        delay=ENGINE.station(backend).contention.delay,
        suspensions=gate.suspensions,
        suspended=gate.suspended,
        time_to_yield=yields[len(yields) * 99 // 100] if yields else None,
    )
