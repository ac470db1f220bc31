"""Where a request is parsed and tokenized, and its reply written.

A query's is done on the event loop, since a helper process takes longer than that to wake. All else
goes to helpers, and this process sees only bytes and arrays, which it copies without the GIL.
Online requests have helpers of their own, so that they never queue behind bulk work.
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
from crosslane.server.intake import Answer, Envelope, Intake, Job

T = TypeVar("T")

# The most that is done on the event loop. A rerank repeats its query, so its strings count too.
_BRIEF_BYTES, _BRIEF_QUOTES, _BRIEF_NUMBERS = 2560, 96, 4096


class Clerks:
    def __init__(self, catalog: Catalog, helpers: int) -> None:
        self._catalog, self._shared = catalog, Shared(catalog)
        self._pools = Helpers(max(helpers // 2, 1), yielding=False), Helpers(helpers, yielding=True)

    def start(self) -> None:
        """Wait until every helper has its copy of the tokenizers."""
        for pool in self._pools:
            for errand in [pool.submit(self._shared, bool) for _ in range(pool.size)]:
                errand.result()

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    @staticmethod
    def is_brief(chunks: list[bytes], size: int) -> bool:
        return size <= _BRIEF_BYTES and b"".join(chunks).count(b'"') <= _BRIEF_QUOTES

    def prepare_here(self, path: str, envelope: Envelope, chunks: list[bytes]) -> Job:
        return ENDPOINTS[path].prepare(Intake(self._catalog, envelope), b"".join(chunks))

    async def prepare(
        self, path: str, envelope: Envelope, chunks: list[bytes], offline: bool
    ) -> Job:
        return await self._ask(offline, _prepare, path, envelope, list(map(PickleBuffer, chunks)))

    async def finish(self, job: Job, parts: Sequence[Floats]) -> bytes | memoryview:
        sealed = len(job.finish.pickled) if isinstance(job.finish, _Sealed) else 0
        if job.numbers + 8 * job.inputs * (job.batch is not None) + sealed // 8 <= _BRIEF_NUMBERS:
            return job.finish(self._catalog, parts)
        return memoryview(await self._ask(job.offline, _finish, job.finish, parts))

    async def _ask(self, offline: bool, work: Callable[..., T], *arguments: object) -> T:
        """A helper may have been killed while it was idle, so a second one is tried."""
        pool = self._pools[offline]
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


def _prepare(catalog: Catalog, path: str, envelope: Envelope, chunks: list[bytes]) -> Job:
    job = ENDPOINTS[path].prepare(Intake(catalog, envelope), b"".join(chunks))
    if isinstance(job.finish, Answer):
        job.finish.reply = PickleBuffer(job.finish.reply)  # type: ignore[assignment]
    else:
        job.finish = _Sealed(memoryview(pickle.dumps(job.finish)))
    return job


def _finish(catalog: Catalog, finish: Callable[..., bytes], parts: Sequence[Floats]) -> Any:
    return PickleBuffer(finish(catalog, parts))
