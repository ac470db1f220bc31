"""The metrics that are read at each scrape: of the queues, the devices and the process."""

import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from crosslane.engine.generation.generator import Generator
from crosslane.server.monitoring.devices import Deployed, Devices
from crosslane.server.monitoring.series import encodable
from crosslane.server.record import Record

PRIORITIES = "online", "offline"  # by `Record.offline`
_MEMORY = Path("/proc/self/statm")

_Values = Mapping[tuple[str, ...], float | None]


class State(Collector):
    def __init__(self, running: Collection[Record]) -> None:
        self.running = running
        self.models: Mapping[str, Deployed] = {}
        self.devices = Devices()
        self.started = time.time()

    def depth(self) -> tuple[list[int], dict[str, list[int]]]:
        """The requests in progress, and each model's tokens still to run, by priority."""
        requests, tokens = [0, 0], {name: [0, 0] for name in self.models}
        for record in self.running:
            requests[record.offline] += 1
            if (left := record.tokens - record.tokens_done) > 0 and record.model in tokens:
                tokens[record.model][record.offline] += left
        return requests, tokens

    def collect(self) -> Iterator[Metric]:
        yield _gauge("ready", "Whether the models are loaded.", "", {(): bool(self.models)})
        yield from self._queues()
        yield from self._caches()
        yield from self._lanes()
        yield from self._process()

    def _queues(self) -> Iterator[Metric]:
        requests, tokens = self.depth()
        yield _gauge(
            "requests_in_progress",
            "Requests that have arrived and not ended.",
            "priority",
            {(priority,): count for priority, count in zip(PRIORITIES, requests, strict=True)},
        )
        yield _gauge(
            "queued_tokens",
            "Tokens of those requests that have yet to be run.",
            "model priority",
            {
                (name, priority): count
                for name, counts in tokens.items()
                for priority, count in zip(PRIORITIES, counts, strict=True)
            },
        )
        yield _counter(
            "batches",
            "Batches, or a generator's steps, that each plan has run.",
            "model priority plan",
            {
                (name, priority, plan.removesuffix(" offline")): count
                for name, model in self.models.items()
                for priority in PRIORITIES
                for plan, count in _runs(model, priority == "offline")
            },
        )

    def _caches(self) -> Iterator[Metric]:
        caches = {
            (name,): model.loops.sequences.pages
            for name, model in self.models.items()
            if isinstance(model, Generator)
        }
        if caches:
            sizes: _Values = {key: pages.count for key, pages in caches.items()}
            yield _gauge("cache_pages", "The size of a generator's KV cache.", "model", sizes)
            held: _Values = {key: pages.count - pages.available for key, pages in caches.items()}
            yield _gauge("cache_pages_held", "Those that sequences are using.", "model", held)

    def _lanes(self) -> Iterator[Metric]:
        devices = self.devices.checked()
        up: _Values = {(each.name,): each.problem is None for each in devices}
        yield _gauge("lane_up", "Whether every model can use the device.", "lane", up)
        yield _counter(
            "lane_busy_seconds",
            "Time in batches. For offline ones it includes their suspensions.",
            "lane priority",
            {
                (each.name, priority): station.busy
                for each in devices
                for priority, station in zip(PRIORITIES, (each.online, each.offline), strict=True)
            },
        )
        delays: _Values = {(each.name,): each.online.contention.delay for each in devices}
        yield _gauge("lane_delay_seconds", "Recent hold-up by other work.", "lane", delays)
        counts: _Values = {(each.name,): each.gate.suspensions for each in devices}
        yield _counter("suspensions", "Stops of offline work by online work.", "lane", counts)
        times: _Values = {(each.name,): each.gate.suspended for each in devices}
        yield _counter("suspended_seconds", "How long those stops lasted.", "lane", times)
        yields: _Values = {(each.name,): each.time_to_yield() for each in devices}
        yield _gauge("time_to_yield_p99_seconds", "Of the last 4,096 stops.", "lane", yields)

    def _process(self) -> Iterator[Metric]:
        """prometheus_client's own collector lists every open socket, which is slow under load."""
        yield GaugeMetricFamily("process_start_time_seconds", "In Unix time.", self.started)
        yield CounterMetricFamily("process_cpu_seconds", "User and system.", time.process_time())
        with suppress(OSError):
            resident = int(_MEMORY.read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            yield GaugeMetricFamily("process_resident_memory_bytes", "Without helpers.", resident)


def _runs(model: Deployed, offline: bool) -> list[tuple[str, int]]:
    if isinstance(model, Generator):
        pipeline = model.loops.pipelines[offline]
        return [(pipeline.name, pipeline.steps)]
    return [(plan.name, plan.batches) for plan in model.at(offline).every_plan]


def _gauge(name: str, meaning: str, labels: str, values: _Values) -> Metric:
    return _filled(GaugeMetricFamily(f"crosslane_{name}", meaning, labels=labels.split()), values)


def _counter(name: str, meaning: str, labels: str, values: _Values) -> Metric:
    return _filled(CounterMetricFamily(f"crosslane_{name}", meaning, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: _Values) -> Metric:
    for labels, value in values.items():
        if value is not None:
            family.add_metric([encodable(label) for label in labels], value)
    return family
