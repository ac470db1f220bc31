"""Generating a batch's lines: enough at once to fill the engine's steps, and in their order."""

import asyncio
from time import monotonic

from crosslane.engine.generation.options import Options
from crosslane.scheduling.work import NEVER
from crosslane.server.faults import Fault, Refusal, as_refusal
from crosslane.server.generation.hosting import HostedGenerator
from crosslane.server.generation.order import Order, Transcript
from crosslane.server.monitoring.logs import Log
from crosslane.server.record import Record

SEATS = 128  # sequences


class Seats:
    def __init__(self, log: Log) -> None:
        self._log = log
        # A block seats all of its lines before the next may, since blocks are saved in order.
        self._turn, self._free = asyncio.Lock(), asyncio.Semaphore(SEATS)

    async def run(
        self, hosted: HostedGenerator, record: Record, orders: list[Order]
    ) -> list[list[Transcript] | Refusal]:
        """For each line. A failure that is not the line's own is raised, to hold the batch up."""
        lines: list[list[asyncio.Task[Transcript | Refusal]]] = []
        try:
            async with self._turn:
                began = monotonic()
                for order in orders:
                    lines.append([])
                    for ids, options in order.choices():
                        await self._free.acquire()
                        task = asyncio.create_task(self._generate(hosted, record, ids, options))
                        task.add_done_callback(lambda _: self._free.release())
                        lines[-1].append(task)
                        await asyncio.sleep(0)  # one a turn, so that queries pass between them
            found = [[await task for task in line] for line in lines]
        finally:
            tasks = [task for line in lines for task in line]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        results = list(map(_of_line, found))
        record.lane, record.computing = hosted.lane, monotonic() - began
        record.generated = sum(
            len(each.ids) for line in results if isinstance(line, list) for each in line
        )
        return results

    async def _generate(
        self, hosted: HostedGenerator, record: Record, ids: list[int], options: Options
    ) -> Transcript | Refusal:
        try:
            pieces = hosted.generator.stream(ids, options, NEVER, offline=True, whole=True)
            return Transcript(*[piece async for piece in pieces])
        except Exception as error:  # even a fault of ours fails only its line
            if (refusal := as_refusal(error)).fault in (Fault.UNAVAILABLE, Fault.FULL):
                raise
            if refusal.fault is Fault.BUG:
                self._log.crash(record.id, error)
            return refusal


def _of_line(choices: list[Transcript | Refusal]) -> list[Transcript] | Refusal:
    refusal = next((each for each in choices if isinstance(each, Refusal)), None)
    return refusal or [each for each in choices if isinstance(each, Transcript)]
