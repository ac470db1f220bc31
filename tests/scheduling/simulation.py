"""Made-up devices on a fake clock, which drive a Scheduler as the engine's threads do."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import numpy as np

from crosslane.errors import DeviceError
from crosslane.program import Batch, Timing
from crosslane.scheduling import Cost, Plan, Profile, Request, Scheduler, Shape, Stage

MS = 1e-3
LINK = 0.02 * MS
SHAPE = Shape(padded=int, flops=1, attention=0.0, token_bytes=12, sequence_bytes=4)


@dataclass
class Speed:
    """Stands in for a lane."""

    fixed: float
    per_token: float

    def __call__(self, tokens):
        return self.fixed + self.per_token * tokens


def cpu_speed():
    """The faster up to 30 tokens or so."""
    return Speed(0.1 * MS, 0.01 * MS)


def gpu_speed():
    return Speed(0.4 * MS, 0.001 * MS)


def make_plan(*stages, max_tokens=4096, max_sequences=4096, wake=0.0):
    """Each stage is a station and its Speed, which calibration has measured exactly."""

    def stage(station, speed):
        compute = tuple((4**power, speed(4**power)) for power in range(9))
        profile = Profile(compute, ((1, LINK), (1e12, LINK)), wake)
        return Stage(station, Cost(SHAPE, profile), speed)

    name = "+".join(station.name for station, _ in stages)
    return Plan(name, tuple(stage(*pair) for pair in stages), max_tokens, max_sequences)


def make_batch(lengths, names, pool_from=0):
    """Every token of a sequence is the next of `names`."""
    batch = Batch.of([[next(names)] * length for length in lengths])
    return Batch(batch.tokens, batch.offsets, pool_from)


def rows_of(*batches):
    """What every made-up model answers: each sequence's name."""
    names = [batch.tokens[0, batch.offsets[:-1]] for batch in batches]
    return np.concatenate(names).astype(np.float32)[:, None]


def output_of(run):
    return rows_of(*(piece.batch for piece in run.pieces)) if run.pieces else None


def is_answered(request):
    right = np.array_equal(request.rows, rows_of(request.batch))
    return request.settled and request.error is None and right


class Simulation:
    """A station takes work only when it is stirred, or at the time of its next probe."""

    def __init__(self):
        self.scheduler, self.now = Scheduler(), 100.0
        self.hold_up = defaultdict(float)  # by station: what another process adds to each run
        self.broken, self.hung = set(), set()
        self.runs = []  # with the time at which each was first taken
        self.settled_at = {}
        self._names = count()
        self._flying, self._busy_until, self._stations = {}, defaultdict(float), {}

    def submit(self, plans, lengths, pool_from=0, **options):
        request = Request(make_batch(lengths, self._names, pool_from), plans, **options)
        self.scheduler.submit(request, self.now)
        self._attend()
        return request

    def call(self, plans, lengths, **options):
        return self.wait(self.submit(plans, lengths, **options))

    def wait(self, request):
        limit = self.now + 60
        while not request.settled:
            assert self._step(limit), "the request is never settled"
        return request

    def advance(self, seconds):
        until = self.now + seconds
        while self._step(until):
            pass
        self.now = until

    def latency(self, request):
        return self.settled_at[request] - request.submitted

    def runs_of(self, request):
        return [run for _, run in self.runs if any(p.request is request for p in run.pieces)]

    def plans_of(self, *requests):
        return {run.plan for request in requests for run in self.runs_of(request)}

    def probe_times(self):
        return [when for when, run in self.runs if not run.pieces]

    def _step(self, limit):
        ends = [
            (timing.returned, run)
            for run, timing in self._flying.items()
            if run.stage.station not in self.hung
        ]
        probes = [(self.scheduler.next_probe(station), station) for station in self._stations]
        when, what = min([*ends, *probes, (math.inf, None)], key=lambda event: event[0])
        if when > limit:
            return False
        self.now = max(self.now, when)
        if what not in self._flying:
            self.scheduler.stirred.add(what)
        elif what.stage.station in self.broken:
            del self._flying[what]
            self.scheduler.fail(what, DeviceError(f"{what.stage.station.name} is lost"), self.now)
        else:
            timing = self._flying.pop(what)
            if timing.returned < self.now:  # it hung
                timing = timing._replace(ended=self.now - LINK, returned=self.now)
            self.scheduler.finish(what, timing, output_of(what))
        self._attend()
        return True

    def _attend(self):
        scheduler = self.scheduler
        while scheduler.stirred:
            station = min(scheduler.stirred, key=lambda station: station.name)
            scheduler.stirred.remove(station)
            self._stations[station] = None
            if (run := scheduler.take(station, self.now)) is not None:
                self._launch(run, station)
        for request in scheduler.settled:
            assert request not in self.settled_at
            self.settled_at[request] = self.now
        scheduler.settled.clear()

    def _launch(self, run, station):
        if not run.step:
            self.runs.append((self.now, run))
        started = max(self.now, self._busy_until[station]) + self.hold_up[station]
        ended = self._busy_until[station] = started + run.stage.lane(run.tokens)
        self._flying[run] = Timing(self.now, self.now, started, ended, ended + LINK)
