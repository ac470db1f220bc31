"""Keeping bulk work's Python from holding up a query, which needs the same GIL.

A thread that wants the GIL waits 5 ms before it asks for it, and a loop inside a C function never
hands it over at all.
"""

import os
import sys
import time
from collections.abc import Iterator
from threading import RLock
from typing import TypeVar

T = TypeVar("T")

STEP = 2048  # items that one pass in C gets through in about 50 µs
_SWITCH_INTERVAL = 0.0001

_lock = RLock()  # a collected call may end inside another's beginning
_jobs: set[object] = set()
_usual = sys.getswitchinterval()


def in_steps(items: list[T]) -> Iterator[list[T]]:
    """Parts of a list, with the GIL offered to other threads between them."""
    for start in range(0, len(items), STEP):
        if start:
            time.sleep(0)
        yield items[start : start + STEP]


def begin(job: object) -> None:
    """Until every job has ended, the interpreter switches threads promptly."""
    global _usual
    with _lock:
        if not _jobs:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual, _SWITCH_INTERVAL))
        _jobs.add(job)


def end(job: object) -> None:
    with _lock:
        _jobs.discard(job)
        if not _jobs:
            _restore()


def _restore() -> None:
    if (
        sys.getswitchinterval() < 1.01 * _SWITCH_INTERVAL
    ):  # unless the program has set its own since
        sys.setswitchinterval(_usual)


def _forget_in_child() -> None:
    global _lock
    _lock = RLock()
    if _jobs:
        _jobs.clear()
        _restore()


os.register_at_fork(after_in_child=_forget_in_child)
