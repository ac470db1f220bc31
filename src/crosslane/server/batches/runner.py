"""Takes each unfinished batch to its end.

A batch's task keeps nothing that matters: after a cancel, an expiry, a failure or a restart alike,
it reads the batch's row and goes on from the checkpoint there. Batches run one at a time, oldest
first, with a few blocks in flight, so that the helpers, the device and the disk all have work.
"""

import asyncio
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any

from crosslane.errors import CrosslaneError
from crosslane.jobs.store import BatchRow, Progress, Status, Store, StoreError
from crosslane.server.apis import ENDPOINTS
from crosslane.server.batches import blocks
from crosslane.server.batches.blocks import Block
from crosslane.server.batches.keeper import Keeper, now
from crosslane.server.batches.seats import Seats
from crosslane.server.batches.survey import STRETCH_WEIGHT, Survey, survey
from crosslane.server.clerks import Clerks
from crosslane.server.fleet import Fleet
from crosslane.server.monitoring.logs import Log
from crosslane.server.record import Record
from crosslane.server.triage import Desk

ROUTE = "/v1/batches"
RETRY = 2.0  # seconds, after a failure
_IN_FLIGHT = 6  # blocks
_GENERATING = 32  # or so many, to keep the seats filled behind a line that goes on and on
# A block grows until it takes this long, or weighs this many stretches: about a megabyte.
_BLOCK_SECONDS, _MOST_STRETCHES = 0.25, 32
_MOST_WEIGHT = _IN_FLIGHT * _MOST_STRETCHES * STRETCH_WEIGHT  # in flight, but for the last block
_SWEEP_EVERY = 60.0  # seconds
_VERDICTS: dict[Status, tuple[str, str]] = {
    "cancelled": ("batch_cancelled", "the batch was cancelled before this request ran"),
    "expired": ("batch_expired", "the batch's completion_window ended before this request ran"),
}


@dataclass(eq=False)
class Runner:
    keeper: Keeper
    fleet: Fleet
    clerks: Clerks
    log: Log
    count: Callable[[Record], None]  # for the metrics, with each block

    def __post_init__(self) -> None:
        self.working: Record | None = None  # for the status page
        self.problems: dict[str, str] = {}  # why a batch is held up
        self._arrival, self._turn = asyncio.Lock(), asyncio.Lock()
        self._clocks: dict[str, asyncio.Timeout] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._seats = Seats(self.log)
        self.unfinished = 0

    def start(self) -> None:
        for row in self.keeper.store.unfinished():
            self.add(row.id)
        self._keep(asyncio.create_task(self._sweep()))

    def add(self, id_: str) -> None:
        self.unfinished += 1
        self._keep(asyncio.create_task(self._see_through(id_)))

    def stop(self, id_: str) -> None:
        """It is being cancelled."""
        if (clock := self._clocks.get(id_)) is not None and not clock.expired():
            clock.reschedule(0)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _sweep(self) -> None:
        while True:
            with suppress(StoreError):
                await self.keeper.do(Store.sweep, now())
            await asyncio.sleep(_SWEEP_EVERY)

    async def _see_through(self, id_: str) -> None:
        while True:
            try:
                if (row := await self._attempt(id_)) is not None:
                    break
            except Exception as error:
                problem = str(error) if isinstance(error, CrosslaneError | OSError) else "a fault"
                if self.problems.get(id_) != problem:
                    self.problems[id_] = problem
                    self.log.event("batch", "warning", id=id_, status="held", message=problem)
                    if problem == "a fault":
                        self.log.crash(id_, error)
                await asyncio.sleep(RETRY)
        self.unfinished -= 1
        self.problems.pop(id_, None)
        self.log.event(
            "batch", id=id_, status=row.status, completed=row.completed, failed=row.failed
        )
        with suppress(StoreError):
            await self.keeper.do(Store.sweep, now())

    async def _attempt(self, id_: str) -> BatchRow | None:
        """The finished row, or None if it was interrupted, to be cancelled or to expire."""
        try:
            async with asyncio.timeout(None) as clock:
                self._clocks[id_] = (
                    clock  # first, so that no cancel falls between this and the read
                )
                row = await self.keeper.do(Store.batch, id_)
                assert row is not None
                if row.is_finished:
                    return row
                if row.status == "cancelling" or time.time() >= row.expires_at:
                    del self._clocks[id_]
                    return await self._cut_short(row)
                if clock.when() is None:
                    clock.reschedule(
                        asyncio.get_running_loop().time() + row.expires_at - time.time()
                    )
                return await self._complete(row)
        except TimeoutError:
            return None
        finally:
            self._clocks.pop(id_, None)

    async def _complete(self, row: BatchRow) -> BatchRow:
        found = None
        async with self._arrival:  # it is bound to its model now, and not at its turn
            if (loss := await self.keeper.do(Store.loss, row.id)) is not None:
                raise StoreError(f"{loss}; restore it from a backup, or cancel the batch")
            if not row.total:
                row, found = await self._survey(row)
        if row.is_finished:
            return row
        self._check_model(row)
        if self._turn.locked():
            found = None  # too large for every waiting batch to keep
        async with self._turn:
            if found is None:
                row, found = await self._survey(row)
            self.working = Record(row.id, ROUTE, time.monotonic(), True, "running", row.model or "")
            self.working.inputs = row.total
            try:
                return await self._run(row, found, "completed")
            finally:
                self.working = None

    async def _cut_short(self, row: BatchRow) -> BatchRow:
        if (loss := await self.keeper.do(Store.loss, row.id)) is not None:
            return await self._fail(row, "lost_file", loss)
        row, found = await self._survey(row)
        return await self._run(row, found, "cancelled" if row.cancelling_at else "expired")

    def _check_model(self, row: BatchRow) -> None:
        """One output must not mix the results of two models."""
        model = self.fleet.interfaces.get(row.model or "")
        if row.model and (model is None or model.digest != row.model_digest):
            raise CrosslaneError(
                f"it began with a model named {row.model}, which is no longer served or has "
                "changed; serve that again, or cancel the batch"
            )

    async def _survey(self, row: BatchRow) -> tuple[BatchRow, Survey]:
        keeper, path = self.keeper, self.keeper.store.path(row.input_file_id)
        found = await self.clerks.ask(Desk.OFFLINE, survey, path, row.endpoint, row.input_done)
        if found.problem is not None:
            return await self._fail(row, *found.problem), found
        if not row.total:
            digest = found.model and self.fleet.interfaces[found.model].digest
            row = await keeper.do(Store.start, row.id, found.total, found.model, digest, now())
        return row, found

    async def _fail(self, row: BatchRow, code: str, message: str) -> BatchRow:
        problem = {"code": code, "message": message, "line": None, "param": None}
        return await self.keeper.do(Store.finish, row.id, "failed", now(), problem)

    async def _run(self, row: BatchRow, found: Survey, end: Status) -> BatchRow:
        if row.is_finished:
            return row
        await self._run_blocks(row, found, _VERDICTS.get(end))
        return await self.keeper.do(Store.finish, row.id, end, now())

    async def _run_blocks(
        self, row: BatchRow, found: Survey, verdict: tuple[str, str] | None
    ) -> None:
        path, cuts, weights = self.keeper.store.path(row.input_file_id), found.cuts, found.weights
        flying: deque[asyncio.Task[Progress]] = deque()
        at, last, size, saved_at = 0, len(cuts) - 1, 1, time.monotonic()
        in_flight = _GENERATING if ENDPOINTS[row.endpoint].generates else _IN_FLIGHT
        try:
            while at < last or flying:
                saved = bisect_right(cuts, row.input_done, key=lambda cut: cut.offset) - 1
                most = weights[max(saved, 0)] + _MOST_WEIGHT
                while at < last and len(flying) < in_flight and weights[at] < most:
                    reach = weights[at] + size * STRETCH_WEIGHT
                    stop = max(bisect_right(weights, reach) - 1, at + 1)
                    repeats = [found.repeats[i] for i in range(at, stop) if i in found.repeats]
                    place = path, cuts[at], cuts[stop].offset, repeats
                    block = Block(row.id, row.endpoint, row.model, *place, verdict)
                    flying.append(asyncio.create_task(self._run_block(block)))
                    at = stop
                done = [await flying.popleft()]
                while flying and flying[0].done():
                    done.append(flying.popleft().result())
                row = await self.keeper.do(Store.advance, row.id, done)
                self.problems.pop(row.id, None)
                if verdict is None and (shown := self.working) is not None:
                    shown.tokens_done = row.tokens
                    shown.tokens = row.tokens * cuts[-1].offset // row.input_done  # an estimate
                seconds, saved_at = time.monotonic() - saved_at, time.monotonic()
                is_quick = seconds < _BLOCK_SECONDS * len(done)
                size = min(2 * size, _MOST_STRETCHES) if is_quick else max(size // 2, 1)
        finally:
            for task in flying:
                task.cancel()
            await asyncio.gather(*flying, return_exceptions=True)

    async def _run_block(self, block: Block) -> Progress:
        record = Record(block.batch_id, "batch", time.monotonic(), True, model=block.model or "")
        batches, sealed, crashes = await self.clerks.ask(Desk.OFFLINE, blocks.prepare, block)
        for crash in crashes:
            self.log.event("crash", "error", **crash)
        record.tokenizing = time.monotonic() - record.began
        rows: list[Any]
        if batches and ENDPOINTS[block.endpoint].generates:
            rows = await self._seats.run(self.fleet.generators[record.model], record, batches)
        else:
            rows = [await self.fleet.run_offline(record, batch) for batch in batches]
        progress = await self.clerks.ask(
            Desk.OFFLINE, blocks.finish, block, PickleBuffer(sealed), rows
        )
        if batches:
            record.status, record.tokens = 200, progress.tokens
            record.inputs, record.truncated = progress.inputs, progress.truncated
            record.total = time.monotonic() - record.began
            record.queueing = max(record.total - record.tokenizing - record.computing, 0.0)
            self.count(record)
        return progress
