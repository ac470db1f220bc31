"""Keeps the event loop's core awake between the queries of a stream.

A core that has slept for a few milliseconds is slow to wake, and its caches are cold. Together
those about double a query's time.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic


class Standby:
    def __init__(self, seconds: float, is_free: Callable[[], bool]) -> None:
        """It polls only while `is_free`, since other work may need the core or the GIL."""
        self._seconds, self._is_free = seconds, is_free
        self._last = self._until = -math.inf
        self.is_polling = False

    def after_query(self, now: float) -> None:
        """One on its own starts nothing, so a quiet server uses no CPU."""
        if now - self._last < self._seconds:
            self._until = now + self._seconds
            if not self.is_polling:
                self._poll()
        self._last = now

    def _poll(self) -> None:
        self.is_polling = monotonic() < self._until and self._is_free()
        if self.is_polling:
            asyncio.get_running_loop().call_soon(self._poll)
