"""The store, for the event loop: every call is made on one thread, in the order that they came."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from crosslane.jobs.store import Store

P = ParamSpec("P")
T = TypeVar("T")


def now() -> int:
    return int(time.time())


class Keeper:
    def __init__(self, folder: Path) -> None:
        self.store = Store(folder)
        self._thread = ThreadPoolExecutor(1, "crosslane store")

    async def do(
        self, method: Callable[Concatenate[Store, P], T], *args: P.args, **named: P.kwargs
    ) -> T:
        return await asyncio.wrap_future(self._thread.submit(method, self.store, *args, **named))

    def close(self) -> None:
        self._thread.shutdown()
        self.store.close()
