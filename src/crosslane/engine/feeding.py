"""Keeps a lane supplied with full batches, while holding only a few slices of the input."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from crosslane.backends import Lane
from crosslane.errors import TextError
from crosslane.program import Batch

# Packs a slice of the texts, given the index of its first.
Pack = Callable[[list[str], int], Batch]

_MIN_SLICE = 2**17  # characters; a smaller slice does not keep the tokenizer's threads busy
_TEXT_COST = 16  # what a text costs beside its characters, so that empty ones count too


def feed(lane: Lane, texts: list[str], pack: Pack, extra: int, read: int) -> Iterator[Batch]:
    """Yield the lane's batches, in order.

    `pack` reads about `read` characters of a text at most, and adds about `extra` to it.
    A large input is packed a slice at a time on a second thread, one slice ahead of the lane.
    """
    if not texts:
        return
    stops = _slice_stops(texts, max(_MIN_SLICE, 16 * lane.max_tokens), _TEXT_COST + extra, read)
    if len(stops) == 1:
        yield from pack(texts, 0).split(lane.max_tokens, lane.max_sequences)
        return

    def prepare(start: int, stop: int, left_over: Batch | None) -> list[Batch]:
        try:
            batch = pack(texts[start:stop], start)
        except TextError as error:
            raise TextError(start + error.index, error.reason) from None
        if left_over is not None:
            batch = _join(left_over, batch)
        return batch.split(lane.max_tokens, lane.max_sequences)

    with ThreadPoolExecutor(1, "crosslane-tokenizer") as worker:
        batches = prepare(0, stops[0], None)
        for start, stop in pairwise(stops):
            # The last batch of a slice is seldom full, so it goes in front of the next.
            upcoming = worker.submit(prepare, start, stop, batches.pop())
            yield from batches
            batches = upcoming.result()
        yield from batches


def _slice_stops(texts: list[str], budget: int, text_cost: int, read: int) -> list[int]:
    """Where each slice ends. It takes texts until it has `budget` characters."""
    if sum(map(len, texts)) + text_cost * len(texts) <= budget:
        return [len(texts)]
    costs = np.minimum(np.fromiter(map(len, texts), np.int64, len(texts)), read)
    slices = np.cumsum(costs + text_cost) // budget
    return [*(np.flatnonzero(np.diff(slices)) + 1).tolist(), len(texts)]


def _join(first: Batch, second: Batch) -> Batch:
    tokens = np.concatenate([first.tokens, second.tokens], axis=1)
    offsets = np.concatenate([first.offsets, second.offsets[1:] + first.token_count])
    return Batch(tokens, offsets, second.pool_from)
