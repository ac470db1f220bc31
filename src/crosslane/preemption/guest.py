"""Making this process a guest, whose GPU work yields to any server's online lanes."""

import ctypes
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from crosslane.preemption import guest_setup
from crosslane.preemption.amd.guest import watcher

# The blocks that a thread or a task has been in. A task's copy can outlast them.
_entered: ContextVar[frozenset[object]] = ContextVar("crosslane_offline", default=frozenset())
_open: set[object] = set()


@contextmanager
def offline() -> Iterator[None]:
    """Make this process's GPU work yield to the online queries of any server on the same GPU.

    Launches are gated in every thread, since autograd makes them from threads of its own. Calls to
    a Model become offline only in the thread or task that is inside the block.
    """
    block = object()
    _blocks.enter()
    try:
        _open.add(block)
        _entered.set(_entered.get() & _open | {block})
        yield
    finally:
        _open.discard(block)
        _blocks.leave()


def is_guest() -> bool:
    """Whether `crosslane offline` started this process, or the caller is inside `offline()`."""
    return guest_setup.STARTED_AS_GUEST or (bool(_open) and not _entered.get().isdisjoint(_open))


def exempt(stream: int) -> None:
    """Never gate launches on this CUstream, nor on a later one that is given the same handle."""
    _library().crosslane_guest_exempt(stream)


class _Blocks:
    """The open `offline()` blocks. CUPTI is held only while there are any."""

    def __init__(self) -> None:
        self._count = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def enter(self) -> None:
        problem = None
        with self._lock:
            if self._count == 0:
                problem = _library().crosslane_guest_start(_cupti_paths())
                watcher.turn(on=True)
            self._count += 1
        if problem is not None and guest_setup.has_gpu():
            _warn_once(os.fsdecode(problem))

    def leave(self) -> None:
        with self._lock:
            self._count -= 1
            if self._count == 0:
                _library().crosslane_guest_stop()
                watcher.turn(on=False)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


_blocks = _Blocks()


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(guest_setup.library_path()))
    library.crosslane_guest_start.argtypes = [ctypes.c_char_p]
    library.crosslane_guest_start.restype = ctypes.c_char_p
    library.crosslane_guest_exempt.argtypes = [ctypes.c_void_p]
    library.crosslane_guest_exempt.restype = library.crosslane_guest_stop.restype = None
    return library


@cache
def _cupti_paths() -> bytes:
    return os.fsencode(guest_setup.cupti_paths())


@cache
def _warn_once(problem: str) -> None:
    logging.getLogger("crosslane").warning("%s: %s", guest_setup.UNGATED, problem)
