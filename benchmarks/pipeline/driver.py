"""An open-loop load: each call is made at its own time, whether or not the others have returned.

Each thread of a pool claims the next arrival, sleeps until it, and makes the blocking call. So no
thread hands work to another, none spins, and a waiting one does not hold the GIL. An arrival can
lack a thread only while every thread is inside a call, and that shows as lateness.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

_THREADS = 32
_LEAD = 0.05  # seconds, for the threads to start
# A core wakes late from a long sleep, and promptly from a short one. So a sleep is taken in two.
_LAST_STEP = 0.0002
_PR_SET_TIMERSLACK = 29  # from <linux/prctl.h>. The default makes each sleep 50 µs too long.


@dataclass(frozen=True)
class Load:
    """For each arrival. Both times are counted from when it was meant to come."""

    lateness: NDArray[np.float64]  # until the call was made
    latency: NDArray[np.float64]  # until it returned
    answers: list
    origin: float  # of the schedule, on the clock


def poisson(rate: float, arrivals: int, seed: int) -> list[float]:
    """The seconds from the start at which each one comes."""
    return np.random.default_rng(seed).exponential(1 / rate, arrivals).cumsum().tolist()


def drive(
    call: Callable[[int], object],
    schedule: Sequence[float],
    meanwhile: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
    threads: int = _THREADS,
) -> Load:
    """Give `call` the index of each arrival at its time. `meanwhile` runs on this thread."""
    total, claims, prctl = len(schedule), count(), ctypes.CDLL(None).prctl
    lateness, latency, answers = [0.0] * total, [0.0] * total, [None] * total
    origin = clock() + _LEAD

    def serve() -> None:
        prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        while (index := next(claims)) < total:
            due = origin + schedule[index]
            for wake in (due - _LAST_STEP, due):
                if (left := wake - clock()) > 0:
                    sleep(left)
            lateness[index] = clock() - due
            answers[index] = call(index)
            latency[index] = clock() - due

    with ThreadPoolExecutor(threads) as pool:
        servers = [pool.submit(serve) for _ in range(threads)]
        meanwhile()
        for server in servers:
            server.result()
    return Load(np.array(lateness), np.array(latency), answers, origin)
