"""What a server's requests share."""

import time
from collections.abc import Sized
from dataclasses import dataclass
from typing import Protocol

from crosslane.backends.cpu import topology
from crosslane.server.admission import Admission
from crosslane.server.batches.keeper import Keeper
from crosslane.server.batches.runner import Runner
from crosslane.server.catalog import Catalog
from crosslane.server.clerks import Clerks
from crosslane.server.faults import Fault, Refusal
from crosslane.server.fleet import Fleet
from crosslane.server.monitoring.logs import Log
from crosslane.server.monitoring.monitor import Monitor
from crosslane.server.record import Record
from crosslane.server.settings import Settings
from crosslane.server.standby import Standby

PATIENCE = 60.0  # seconds, for a client to send its body, or to take a piece of its reply
_STAND_BY, _CORES_TO_SPARE_ONE = 0.05, 8


class Interruptible(Protocol):
    waiting_since: float | None  # on its client

    def interrupt(self, fault: Fault, message: str) -> None: ...


@dataclass(frozen=True)
class Loaded:
    fleet: Fleet
    catalog: Catalog
    clerks: Clerks


class Service:
    def __init__(self, settings: Settings, log: Log, keeper: Keeper | None = None) -> None:
        self.settings, self.log, self.began = settings, log, int(time.time())
        cores = topology.default_threads()
        self.helpers = settings.helpers or min(max(cores // 4, 1), 4)
        usual = _STAND_BY if cores >= _CORES_TO_SPARE_ONE else 0
        seconds = usual if settings.stand_by is None else settings.stand_by
        self._standby, self._bulk_needs_cores = Standby(seconds, self._has_spare_core), True
        self.admission = Admission(settings.limits)
        self.running: dict[Record, Interruptible] = {}
        self.tasks: Sized = self.running  # the HTTP server's: those too that have yet to start
        self.monitor = Monitor(self.running)
        self.loaded: Loaded | None = None
        self._keeper = keeper
        self.runner: Runner | None = None

    def load(self) -> Loaded:
        """It takes seconds, so it is not for the event loop."""
        settings, fleet = self.settings, Fleet(self.settings)
        catalog = Catalog(fleet.interfaces, settings.limits, settings.auto_truncate)
        clerks = Clerks(catalog, self.helpers)
        clerks.start()
        return Loaded(fleet, catalog, clerks)

    def open(self, loaded: Loaded) -> None:
        self.monitor.watch(deployed := loaded.fleet.deployed)
        devices = (each.backends[0].device for each in deployed.values())
        self.loaded, self._bulk_needs_cores = loaded, "cpu" in devices
        if self._keeper is not None:
            count = self.monitor.finished
            self.runner = Runner(self._keeper, loaded.fleet, loaded.clerks, self.log, count)
            self.runner.start()

    def batches(self) -> Runner:
        self.ready()
        if self.runner is None:
            raise Refusal(
                Fault.NO_ROUTE, "this server keeps no files or batches; start it with --data-dir"
            )
        return self.runner

    @property
    def running_batch(self) -> Record | None:
        return self.runner.working if self.runner else None

    def ready(self) -> Loaded:
        if self.loaded is None:
            raise Refusal(Fault.UNAVAILABLE, "the models are loading; try again soon")
        return self.loaded

    def is_alone(self) -> bool:
        """Whether the caller's is the only online request, with no other about to begin."""
        return self.admission.requests[False] == 1 and len(self.tasks) <= len(self.running)

    def account(self, record: Record) -> None:
        """After its reply has gone, so as not to delay that."""
        self.monitor.finished(record)
        if self.settings.log_requests:
            self.log.request(record)
        if record.status == 200 and not record.offline:
            self._standby.after_query(time.monotonic())

    def tick(self) -> None:
        """Once a second. It stands in for a timer on each request, which would slow a query."""
        self.monitor.tick(now := time.monotonic())
        for each in self.running.values():
            if each.waiting_since is not None and now > each.waiting_since + PATIENCE:
                each.interrupt(Fault.SLOW, f"the body did not arrive in {PATIENCE:.0f} seconds")

    def interrupt_all(self) -> None:
        for each in self.running.values():
            each.interrupt(Fault.UNAVAILABLE, "the server is stopping; try again")

    def _has_spare_core(self) -> bool:
        online, offline = self.admission.requests
        return not online and not (self._bulk_needs_cores and (offline or self.running_batch))
