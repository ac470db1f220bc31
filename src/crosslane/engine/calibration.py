"""Timing a lane on made-up batches, and keeping the result for the next start."""

import hashlib
import math
import time
from dataclasses import asdict
from itertools import pairwise
from statistics import median

import numpy as np

from crosslane.backends import Backend, Lane
from crosslane.caches import CacheFile
from crosslane.program import Batch, Conv, Floats, Linear, Program, Rows, Stored, Timing
from crosslane.scheduling import Profile, Shape
from crosslane.scheduling.contention import NOISE
from crosslane.scheduling.cost import IDLE_SECONDS, Points

FORMAT_VERSION = 1

_SMALLEST = 16  # tokens; the sizes double from here
_SWEEPS = 3  # over the sizes. The fastest counts, so a bad spell does not bend the curve.
_REPEATS, _SECONDS_EACH = 7, 0.03  # at one size in one sweep, whichever comes first
_LONGEST_RUN = 0.1  # seconds. Beyond a batch that takes this long, time is taken as proportional.
_SLOWEST_BUS = 5e9  # bytes a second
# A lane's caller computes or spins. If it had a CPU for less of the time, the machine was busy.
_LEAST_CPU_SHARE = 0.75
_MAX_AGE = 7 * 86400  # seconds, so that a bad Profile that went unnoticed does not last


def sample_batch(lane: Lane, tokens: int, seed: int = 0) -> Batch:
    """So many random tokens, in sequences of 16 to 128. Or as many items as that is, from one."""
    random = np.random.default_rng([seed, tokens])
    if lane.form is not None:
        shape = max(tokens // lane.max_length, 1), lane.form.size
        items = random.integers(256, size=shape, dtype=np.uint8)
        if lane.form.dtype is np.uint8:
            return Batch.of_items(items, lane.max_length)
        return Batch.of_items(np.asarray(items / np.float32(128) - 1), lane.max_length)
    lengths = np.minimum(random.integers(16, 129, tokens), lane.max_length)
    ends = np.cumsum(lengths)
    ids = random.integers((lane.table_sizes or (2**15,))[0], size=tokens)
    return Batch.of([part.tolist() for part in np.split(ids, ends[ends < tokens])])


def calibrate(lane: Lane, program: Program, shape: Shape) -> tuple[Profile, bool]:
    """Also says whether the device was free of other work, so that the Profile is worth keeping."""
    samples: dict[int, tuple[Batch, Floats | None]] = {}
    sweeps: dict[int, list[list[Timing]]] = {}
    began, cpu_began = time.monotonic(), time.thread_time()
    tokens = min(max(_SMALLEST, lane.least_batch().token_count), lane.max_tokens)
    while tokens not in samples:
        batch = sample_batch(lane, tokens).split(tokens, lane.max_sequences)[0]
        samples[tokens] = batch, _sample_rows(program, batch)
        sweeps[tokens] = [_time(lane, *samples[tokens])]
        if _compute(sweeps[tokens][0]) < _LONGEST_RUN:
            tokens = min(2 * tokens, lane.max_tokens)
    for _ in range(_SWEEPS - 1):
        for tokens, sample in samples.items():
            sweeps[tokens].append(_time(lane, *sample))
    had_cpu = time.thread_time() - cpu_began >= _LEAST_CPU_SHARE * (time.monotonic() - began)

    compute, link, waits = {}, {}, []
    for tokens, (batch, _) in samples.items():
        work, traffic = shape.sizes(batch.token_count, batch.sequence_count)
        fair_wait = NOISE + traffic / _SLOWEST_BUS
        timings = [timing for sweep in sweeps[tokens] for timing in sweep]
        compute[work] = min(map(_compute, sweeps[tokens]))
        link[traffic] = median(_outside(t, fair_wait) for t in timings)
        waits += [t.started - t.launched > fair_wait for t in timings]

    smallest, idle = next(iter(samples.values())), []
    for _ in range(_REPEATS):
        time.sleep(5 * IDLE_SECONDS)
        timing = lane.run_timed(*smallest)[1]
        idle.append(timing.ended - timing.started + _outside(timing, NOISE))
        waits.append(timing.started - timing.launched > 2 * NOISE)
    curves = _points(compute), _points(link)
    wake = max(0.0, median(idle) - sum(points[0][1] for points in curves))
    return Profile(*curves, wake), had_cpu and sum(waits) < len(waits) / 10


class ProfileCache:
    """A file for each shape of Program, device and precision. Of weights, only formats matter."""

    def __init__(self, backend: Backend, program: Program, max_tokens: int) -> None:
        ops: list[object] = [
            (type(op).__name__, op.out.rows.name, op.out.width) for op in program.ops
        ]
        ops += (op.out.grid for op in program.ops if op.out.rows is Rows.PIXELS)
        ops += (op.weight.shape for op in program.ops if isinstance(op, Conv))
        matrices = (op.weight for op in program.ops if isinstance(op, Linear))
        ops += (slab.format.name for m in matrices if isinstance(m, Stored) for slab in m.slabs)
        key = backend.hardware, backend.precision, ops, program.max_length, max_tokens
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        name = f"{backend.hardware[:120]} {backend.precision} {digest}"
        self._file = CacheFile("profiles", name, FORMAT_VERSION)

    def read(self) -> Profile | None:
        content = self._file.read(_MAX_AGE)
        try:
            curves = [
                tuple((float(size), float(seconds)) for size, seconds in content[name])
                for name in ("compute", "link")
            ]
            wake = float(content["wake"])
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        sound = all(map(_is_sound, curves)) and 0 <= wake < math.inf
        return Profile(curves[0], curves[1], wake) if sound else None

    def write(self, profile: Profile) -> None:
        self._file.write(asdict(profile))


def _sample_rows(program: Program, batch: Batch) -> Floats | None:
    if program.input is None:
        return None
    count = batch.token_count if program.input.rows is Rows.TOKENS else batch.sequence_count
    return np.random.default_rng(0).standard_normal((count, program.input.width), np.float32)


def _time(lane: Lane, batch: Batch, rows: Floats | None) -> list[Timing]:
    """The first run warms the caches, or captures a graph. Only a long one is kept."""
    first = lane.run_timed(batch, rows)[1]
    if first.ended - first.started > _LONGEST_RUN:
        return [first]
    timings = [lane.run_timed(batch, rows)[1]]
    while len(timings) < _REPEATS and timings[-1].returned - first.returned < _SECONDS_EACH:
        timings.append(lane.run_timed(batch, rows)[1])
    return timings


def _compute(timings: list[Timing]) -> float:
    return median(t.ended - t.started for t in timings)


def _outside(t: Timing, fair_wait: float) -> float:
    """The link's time. A longer wait than is fair is another process's doing, and is left out."""
    waited = t.started - t.launched
    return (t.launched - t.called) + (waited if waited < fair_wait else 0) + (t.returned - t.ended)


def _points(curve: dict[float, float]) -> Points:
    return tuple((size, max(seconds, 1e-7)) for size, seconds in sorted(curve.items()))


def _is_sound(points: Points) -> bool:
    positive = all(1e-9 < number < 1e15 for point in points for number in point)
    return bool(points) and positive and all(a[0] < b[0] for a, b in pairwise(points))
