"""The native thread that suspends this process's AMD queues, while it is inside `offline()`."""

import ctypes
import logging
import os
import threading
from functools import cache

from crosslane.preemption.amd import guest_setup

_gpus = cache(guest_setup.find_gpus)


class _Watcher:
    def __init__(self) -> None:
        self._is_on = False
        self._spared: set[bytes] = set()
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._restart)

    def turn(self, on: bool) -> None:
        """Once it is off, every queue runs."""
        with self._lock:
            self._is_on = on
            self._apply()

    def spare(self, uuid: bytes) -> None:
        """Never suspend this GPU's queues, since the process's online lanes share them."""
        with self._lock:
            self._spared.add(uuid)
            if self._is_on:
                self._apply()

    def _apply(self) -> None:
        if not _gpus():
            return
        gpus = []
        for gpu in _gpus() if self._is_on else []:
            if guest_setup.uuid_of(gpu) in self._spared:
                _warn_once(gpu.pci_address)
            else:
                gpus.append(gpu)
        library().crosslane_amd_watch(os.fsencode(guest_setup.describe(gpus)) if gpus else None)

    def _restart(self) -> None:
        self._lock = threading.Lock()
        if self._is_on:
            self._apply()


watcher = _Watcher()


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(guest_setup.library_path()))
    loaded.crosslane_amd_watch.argtypes = [ctypes.c_char_p]
    loaded.crosslane_amd_watch.restype = None
    return loaded


@cache
def _warn_once(address: str) -> None:
    logging.getLogger("crosslane").warning(
        "inside offline(), only calls to a Model yield on the GPU at %s: this process has online "
        "lanes there, which suspending its queues would stop; run other work in its own process",
        address,
    )
