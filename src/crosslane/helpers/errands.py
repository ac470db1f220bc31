"""A helper's own side: it does one errand after another, until its parent is gone."""

import gc
import os
import pickle
import traceback
from contextlib import suppress
from socket import socket
from typing import Any

from crosslane.helpers import wire


def serve(descriptor: int, yielding: int) -> None:
    shared: dict[int, object] = {}
    with socket(fileno=descriptor) as link, suppress(EOFError, ConnectionError):
        while True:
            wire.send(link, _reply(shared, yielding, *wire.receive(link)))


def _reply(
    shared: dict[int, object],
    yielding: int,
    stale: list[int],
    key: int,
    recipe: bytes | None,
    *errand: Any,
) -> list[bytes | memoryview]:
    for old in stale:
        del shared[old]
    if recipe is not None:
        shared[key] = pickle.loads(recipe)
        gc.freeze()
        if yielding:  # only now, or on a busy machine it would take minutes to start
            with suppress(OSError):  # a sandbox may refuse
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    work, *arguments = errand
    try:
        return wire.pack((work(shared[key], *arguments), None))
    except Exception as error:
        error.add_note("In a helper process:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return wire.pack((None, error))
