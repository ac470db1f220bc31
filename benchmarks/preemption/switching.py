"""Times suspending and resuming, by working the gate and watching what the GPU says it does."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_PAUSES = (0.002, 0.006)  # seconds between samples
_STAYS = 0.0001  # At an open gate, too, the GPU says that it waits, but for far less time.
_SWITCH_INTERVAL = 0.005  # Python's default
_OLD_WAITS = 0.0003  # for the GIL, which began under the shorter interval, are over by then
_LIMIT = 0.04  # for each half, which keeps a sample inside the gate's lease


def sample(page: Any, is_waiting: Callable[[], object], until: float) -> list[tuple[float, float]]:
    """The seconds to suspend and to resume, at random moments when there is work to stop."""
    samples, pauses = [], random.Random(0)
    while time.monotonic() + _PAUSES[1] < until:
        time.sleep(pauses.uniform(*_PAUSES))
        with _keeping_the_gil():
            if not is_waiting():
                samples.append(switch(page, is_waiting))
    return samples


def switch(
    page: Any, is_waiting: Callable[[], object], clock: Callable[[], float] = time.monotonic
) -> tuple[float, float]:
    ticket = page.raise_(raised := clock())
    try:
        stopped = None
        while (now := clock()) - raised < _LIMIT:
            if not is_waiting():
                stopped = None
            elif stopped is None:
                stopped = clock()
            elif now - stopped >= _STAYS:
                break
    finally:
        page.lower(ticket, lowered := clock(), 0.0)
    while is_waiting() and clock() - lowered < _LIMIT:
        pass
    return (now if stopped is None else stopped) - raised, clock() - lowered


@contextmanager
def _keeping_the_gil() -> Iterator[None]:
    """Offline calls make threads switch promptly, and a poll would time the jobs' Python."""
    prompt = sys.getswitchinterval()
    try:
        sys.setswitchinterval(_SWITCH_INTERVAL)
        outlasted = time.monotonic() + _OLD_WAITS
        while time.monotonic() < outlasted:
            pass
        yield
    finally:
        sys.setswitchinterval(prompt)
