"""Running a request's choices side by side."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from crosslane.engine.generation.generator import Generator
from crosslane.engine.generation.options import Generation, Options
from crosslane.scheduling.work import NEVER
from crosslane.server.generation.order import Order

_Mail = asyncio.Queue[tuple[int, Generation] | Exception]


@asynccontextmanager
async def pieces_of(
    generator: Generator, order: Order, offline: bool, whole: bool
) -> AsyncIterator[AsyncIterator[tuple[int, Generation]]]:
    """Each piece as it comes, with its choice. Leaving the context frees every choice's pages.

    With `whole`, a choice comes in one piece.
    """
    mail, tasks = _Mail(order.choice_count), []

    async def run(choice: int, ids: list[int], options: Options) -> None:
        try:
            async with aclosing(generator.stream(ids, options, NEVER, offline, whole)) as stream:
                async for piece in stream:
                    await mail.put((choice, piece))
        except Exception as error:
            await mail.put(error)

    async def collect() -> AsyncIterator[tuple[int, Generation]]:
        unfinished = order.choice_count
        while unfinished:
            if isinstance(letter := await mail.get(), Exception):
                raise letter
            unfinished -= letter[1].finish_reason is not None
            yield letter

    try:
        for choice, (ids, options) in enumerate(order.choices()):
            tasks.append(asyncio.create_task(run(choice, ids, options)))
            await asyncio.sleep(0)  # one a turn, so that queries pass between them
        async with aclosing(collect()) as pieces:  # type: ignore[type-var]
            yield pieces
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
