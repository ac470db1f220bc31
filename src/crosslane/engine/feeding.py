"""Keeps the lanes supplied with full batches, while holding only a few slices of the input."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from crosslane.engine import tracing
from crosslane.engine.calls import Call
from crosslane.engine.courtesy import STEP, in_steps
from crosslane.engine.waiting import aside
from crosslane.errors import TextError
from crosslane.program import Batch, Floats
from crosslane.scheduling.work import NEVER

# Packs a slice of the texts, given the index of its first.
Pack = Callable[[list[str], int], Batch]

BRIEF = 2048  # characters. Tokenizing more would hold up an event loop.
_MANY_VALUES = 2**16  # of a result. So would copying more.
_MIN_SLICE = 2**17  # characters; a smaller slice does not keep the tokenizer's threads busy
_TEXT_COST = 16  # what a text costs beside its characters, so that empty ones count too


def is_query(texts: list[str], extra: int) -> bool:
    """Whether they are few enough to be packed in one go, with no need of `feed`."""
    count = len(texts)
    brief = 0 < count < BRIEF and sum(map(len, texts)) + (_TEXT_COST + extra) * count <= BRIEF
    return brief and tracing.current is None  # only `feed` records the tokenizing


async def feed(
    call: Call,
    texts: list[str],
    pack: Pack,
    receive: Callable[[Floats], None],
    extra: int,
    read: int,
) -> int:
    """Pass the rows of each batch to `receive`, in order. Returns the count of tokens.

    `pack` reads about `read` characters of a text at most, and adds about `extra` to it.
    A large input is packed a slice at a time, while the lanes run the slice before.
    """
    if not texts:
        return 0
    deployment, text_cost = call.deployment, _TEXT_COST + extra
    budget = max(_MIN_SLICE, 16 * deployment.max_tokens)
    cost = sum(map(len, texts)) + text_cost * len(texts) if len(texts) <= STEP else NEVER
    stops = [len(texts)]
    if cost > budget:
        stops = await call.aside(partial(_slice_stops, texts, budget, text_cost, read))

    def pack_slice(start: int, stop: int) -> Batch:
        try:
            return pack(texts[start:stop], start)
        except TextError as error:
            raise TextError(start + error.index, error.reason) from None

    return await feed_slices(call, stops, pack_slice, receive, is_brief=cost <= BRIEF)


async def feed_slices(
    call: Call,
    stops: list[int],
    pack: Callable[[int, int], Batch],
    receive: Callable[[Floats], None],
    is_brief: bool,
) -> int:
    """`pack` is given where a slice starts and stops. If it is brief, it may hold up the loop."""
    deployment = call.deployment

    def prepare(start: int, stop: int, left_over: Batch | None) -> list[Batch]:
        began = time.monotonic()
        batch = pack(start, stop)
        if tracing.current is not None:
            tracing.current.add_tokenizing(began, batch)
        if left_over is not None:
            batch = Batch.joined([left_over, batch])
        return batch.split(deployment.max_tokens, deployment.max_sequences)

    start, tokens, left_over = 0, 0, None
    for stop in stops:
        if is_brief:
            batches = prepare(start, stop, left_over)
        else:
            batches = await call.aside(partial(prepare, start, stop, left_over))
        # The last batch of a slice of texts is seldom full, so it goes in front of the next.
        has_more = stop < stops[-1]
        left_over = batches.pop() if has_more and batches[-1].items is None else None
        call.submit(batches, is_all=len(stops) == 1)
        for batch in batches:
            tokens += batch.token_count
        while len(call.pending) > (len(batches) if has_more else 0):
            rows = await call.collect()
            if rows.size > _MANY_VALUES:
                await aside(NEVER, partial(receive, rows), deployment.is_offline)
            else:
                receive(rows)
        start = stop
    return tokens


def _slice_stops(texts: list[str], budget: int, text_cost: int, read: int) -> list[int]:
    """Where each slice ends. It takes texts until it has `budget` characters."""
    lengths = [np.fromiter(map(len, part), np.int64, len(part)) for part in in_steps(texts)]
    costs = np.minimum(np.concatenate(lengths), read)
    slices = np.cumsum(costs + text_cost) // budget
    return [*(np.flatnonzero(np.diff(slices)) + 1).tolist(), len(texts)]
