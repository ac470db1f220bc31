"""The engine's counters for each device, read without its lock. Every model shares them."""

import heapq
from collections.abc import Iterable

from crosslane.backends import Backend
from crosslane.engine.deployment import Deployment
from crosslane.engine.dispatch import ENGINE
from crosslane.engine.generation.generator import Generator

Deployed = Deployment | Generator


class Device:
    def __init__(self, backend: Backend) -> None:
        self.name, self.gate = backend.device, backend.gate
        self.online, self.offline = ENGINE.station(backend), ENGINE.station(backend, offline=True)
        self.problem: str | None = None  # why some model cannot use it
        self._time_to_yield: float | None = None
        self._yields_read_at = 0  # the count of suspensions
        self._online_seen, self._offline_seen = self.online.busy, self.offline.busy
        self._suspended_seen = self.gate.suspended

    def time_to_yield(self) -> float | None:
        """The same p99 as in a model's status, without sorting them all."""
        if self._yields_read_at != (suspensions := self.gate.suspensions):
            self._yields_read_at = suspensions
            if yields := self.gate.yields():
                self._time_to_yield = heapq.nlargest((len(yields) + 99) // 100, yields)[-1]
        return self._time_to_yield

    def load(self, seconds: float) -> tuple[float, float]:
        """The shares of the `seconds` since the last call that online and offline work had.

        A batch's time is counted when it ends, so what does not fit is kept for the next call.
        """
        online = min(self.online.busy - self._online_seen, seconds)
        offline = min(self.offline.busy - self._offline_seen, seconds)
        suspended = self.gate.suspended - self._suspended_seen
        self._online_seen += online
        self._offline_seen += offline
        self._suspended_seen += suspended
        offline = min(offline - suspended, seconds - online)
        return max(online, 0.0) / seconds, max(offline, 0.0) / seconds


class Devices:
    def __init__(self, deployments: Iterable[Deployed] = ()) -> None:
        self._deployments = list(deployments)
        backends = {each.device: each for model in self._deployments for each in model.backends}
        self.all = [Device(backend) for backend in backends.values()]
        self._plans = [
            plan
            for model in self._deployments
            if isinstance(model, Deployment)
            for plan in model.every_plan + model.at(offline=True).every_plan
        ]
        self._loops = [each.loops for each in self._deployments if isinstance(each, Generator)]
        self._faults: list[str | None] = [None] * (len(self._plans) + 2 * len(self._loops))

    def checked(self) -> list[Device]:
        """With each one's `problem` up to date. A model's status is slow, so it is seldom read."""
        faults = [plan.fault for plan in self._plans]
        faults += [problem for loops in self._loops for problem in loops.problems]
        if faults != self._faults:
            self._faults = faults
            lanes = [lane for model in self._deployments for lane in model.status().lanes]
            problems = {lane.device: lane.problem for lane in lanes if lane.problem is not None}
            for device in self.all:
                device.problem = problems.get(device.name)
        return self.all
