"""Where a request is parsed and tokenized, and its reply written.

A query's is done on the event loop. All else goes to helpers, and this process sees only bytes and
arrays, which it copies without the GIL.
"""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any, TypeVar

from crosslane.helpers import HelperError, Helpers, Shared
from crosslane.program import Floats
from crosslane.server.apis import ENDPOINTS
from crosslane.server.catalog import Catalog
from crosslane.server.intake import Envelope, Intake
from crosslane.server.job import Answer, Job
from crosslane.server.triage import Desk, desk_to_write

T = TypeVar("T")


class Clerks:
    def __init__(self, catalog: Catalog, helpers: int) -> None:
        self._catalog, self._shared = catalog, Shared(catalog)
        self._pools = {
            Desk.SHORT: Helpers(1, yielding=False),
            Desk.LONG: Helpers(max(helpers // 2, 1), yielding=False),
            Desk.OFFLINE: Helpers(helpers, yielding=True),
        }

    def start(self) -> None:
        """Wait until every helper has its copy of the tokenizers."""
        self._catalog.warm()
        seats = (pool for pool in self._pools.values() for _ in range(pool.size))
        for errand in [pool.submit(self._shared, _warm) for pool in seats]:
            errand.result()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    async def prepare(self, desk: Desk, path: str, envelope: Envelope, chunks: list[bytes]) -> Job:
        if desk is Desk.LOOP:
            return ENDPOINTS[path].prepare(Intake(self._catalog, envelope), b"".join(chunks))
        return await self.ask(desk, _prepare, path, envelope, list(map(PickleBuffer, chunks)))

    async def finish(self, job: Job, parts: Sequence[Floats]) -> bytes | memoryview:
        if isinstance(job.finish, Answer):
            return job.finish.reply
        # An item of a reply costs as much as about 8 numbers, and so do 64 bytes that it echoes.
        sealed = len(job.finish.pickled) if isinstance(job.finish, _Sealed) else 0
        desk = desk_to_write(job.offline, job.numbers + 8 * job.inputs + sealed // 8)
        if desk is Desk.LOOP:
            return job.finish(self._catalog, parts)
        return memoryview(await self.ask(desk, _finish, job.finish, parts))

    async def write(
        self, desk: Desk, finish: Callable[..., bytes], parts: Sequence[object]
    ) -> bytes | memoryview:
        if desk is Desk.LOOP:
            return finish(self._catalog, parts)
        return memoryview(await self.ask(desk, _finish, finish, parts))

    async def do(self, desk: Desk, work: Callable[..., T], *arguments: object) -> T:
        if desk is Desk.LOOP:
            return work(self._catalog, *arguments)
        return await self.ask(desk, work, *arguments)

    async def ask(self, desk: Desk, work: Callable[..., T], *arguments: object) -> T:
        """A helper may have been killed while it was idle, so a second one is tried."""
        pool = self._pools[desk]
        try:
            return await asyncio.wrap_future(pool.submit(self._shared, work, *arguments))
        except HelperError:
            return await asyncio.wrap_future(pool.submit(self._shared, work, *arguments))


@dataclass
class _Sealed:
    """A job's ending, which may hold thousands of strings, as bytes that are passed on unread."""

    pickled: memoryview

    def __call__(self, catalog: Catalog, parts: Sequence[Floats]) -> Any:
        return pickle.loads(self.pickled)(catalog, parts)

    def __reduce__(self) -> tuple[object, ...]:
        return _Sealed, (PickleBuffer(self.pickled),)


def _warm(catalog: Catalog) -> None:
    """It is here so that a helper imports the routes now, and not while its first request waits."""
    catalog.warm()


def _prepare(catalog: Catalog, path: str, envelope: Envelope, chunks: list[bytes]) -> Job:
    job = ENDPOINTS[path].prepare(Intake(catalog, envelope), b"".join(chunks))
    if isinstance(job.finish, Answer):
        job.finish.reply = PickleBuffer(job.finish.reply)  # type: ignore[assignment]
    elif job.order is None:  # a generation's ending is small, and a stream needs it open
        job.finish = _Sealed(memoryview(pickle.dumps(job.finish)))
    return job


def _finish(catalog: Catalog, finish: Callable[..., bytes], parts: Sequence[object]) -> Any:
    return PickleBuffer(finish(catalog, parts))
