"""Closes the connections that uvicorn would keep for ever.

Its keep-alive timer starts only after a reply, and stops at the next byte. So it misses a client
that sends nothing, or half of a request's head. And its closing waits for a client to read.
"""

from collections.abc import Iterable
from typing import Any


class Sweeper:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._quiet: dict[Any, tuple[object, float]] = {}  # its last request, and since when

    def sweep(self, connections: Iterable[Any], now: float) -> None:
        """They are uvicorn's protocol objects."""
        before, self._quiet = self._quiet, {}
        for each in list(connections):
            if each.cycle is None or each.cycle.response_complete or each.transport.is_closing():
                last, since = before.get(each, (each.cycle, now))
                self._quiet[each] = each.cycle, (since := since if last is each.cycle else now)
                if now - since >= self._patience:
                    each.transport.abort()
