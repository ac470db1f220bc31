"""What the server tells of its requests, and what /metrics and /status.json answer."""

import time
from collections.abc import Collection, Mapping
from itertools import islice

import orjson
from prometheus_client import CollectorRegistry, generate_latest

from crosslane.server.monitoring.devices import Deployed, Devices
from crosslane.server.monitoring.history import SPAN, History
from crosslane.server.monitoring.series import encodable
from crosslane.server.monitoring.state import State
from crosslane.server.monitoring.traffic import Traffic
from crosslane.server.record import Record

MAX_JOBS = 20  # that are listed
_LARGE = 4096  # tokens, from which an online request is a job
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Monitor:
    """Use it only on the event loop, which owns `running`."""

    def __init__(self, running: Collection[Record]) -> None:
        self._state, self._traffic, self._history = State(running), Traffic(), History()
        self._registry = CollectorRegistry()
        self._registry.register(self._state)
        self._ticked = time.monotonic()
        # Points have Unix times, but stay in order if the clock is set.
        self._epoch = self._state.started - self._ticked

    def watch(self, models: Mapping[str, Deployed]) -> None:
        self._state.models, self._state.devices = dict(models), Devices(models.values())
        for name in models:  # so that a rate sees the first request
            self._traffic.of(name, offline=False)
            self._traffic.of(name, offline=True)

    def finished(self, record: Record) -> None:
        self._traffic.add(record)
        self._history.add(record)

    def tick(self, now: float) -> None:
        """`now` is on the clock of `time.monotonic`."""
        if (seconds := now - self._ticked) < 0.01:
            return
        self._ticked = now
        loads = {
            device.name: [round(share, 4) for share in device.load(seconds)]
            for device in self._state.devices.all
        }
        self._history.close(round(self._epoch + now, 3), seconds, loads)

    def metrics(self) -> tuple[bytes, str]:
        return b"".join([*self._traffic.lines(), generate_latest(self._registry)]), _CONTENT_TYPE

    def snapshot(self, since: float, batch: Record | None = None) -> bytes:
        """`batch` is a job that is no request."""
        state, now = self._state, time.monotonic()
        devices, (requests, tokens) = state.devices.checked(), state.depth()
        jobs = [record for record in state.running if record.offline or record.tokens >= _LARGE]
        jobs[:0] = [batch] if batch else []
        is_degraded = any(device.problem is not None for device in devices)
        report = {
            "state": "degraded" if is_degraded else "ready" if state.models else "loading",
            "started": state.started,
            "time": self._epoch + now,
            "span": SPAN,
            "recent": self._history.recent(),
            "in_progress": {"online": requests[False], "offline": requests[True]},
            "models": [self._model(name, sum(tokens[name])) for name in state.models],
            "lanes": [
                {
                    "name": device.name,
                    "problem": device.problem and encodable(device.problem),
                    "suspensions": device.gate.suspensions,
                }
                for device in devices
            ],
            "job_count": len(jobs),
            "jobs": [_job(record, now) for record in islice(jobs, MAX_JOBS)],
            "history": self._history.since(since),
        }
        return orjson.dumps(report)

    def _model(self, name: str, queued_tokens: int) -> dict[str, object]:
        online, offline = self._traffic.of(name, False), self._traffic.of(name, True)
        backends = self._state.models[name].backends
        return {
            "name": encodable(name),
            "lanes": [f"{backend.device} {backend.precision}" for backend in backends],
            "tokens": sum(each.tokens.value + each.generated.value for each in (online, offline)),
            "queued_tokens": queued_tokens,
        }


def _job(record: Record, now: float) -> dict[str, object]:
    return {
        "id": record.id,
        "route": record.route,
        "model": encodable(record.model),
        "priority": record.priority,
        "stage": record.stage,
        "inputs": record.inputs,
        "tokens": record.tokens,
        "tokens_done": record.tokens_done,
        "generated": record.generated,
        "seconds": round(now - record.began, 3),
    }
