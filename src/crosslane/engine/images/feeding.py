"""Decodes a call's images on every core, a slice ahead of the lanes."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np

from crosslane.engine import offloading
from crosslane.engine.calls import Call
from crosslane.engine.feeding import feed_slices
from crosslane.engine.images.interface import ImageInterface
from crosslane.engine.images.sources import Item, Source, name_of
from crosslane.errors import ImageError
from crosslane.helpers import HelperError, Helpers, Shared
from crosslane.program import Batch, Floats

_CORES = min(len(os.sched_getaffinity(0)), 32)
_EACH = 8  # images of a slice for each core, so that few stand idle while it ends

_helpers = Helpers(min(_CORES, 8), yielding=True)


async def feed_images(
    call: Call,
    shared: Shared[ImageInterface],
    sources: list[Source],
    receive: Callable[[Floats], None],
) -> int:
    """Pass the rows of each batch to `receive`, in order. Returns the count of tokens."""
    interface, deployment = shared.local, call.deployment
    full = max(min(deployment.max_tokens // interface.max_length, deployment.max_sequences), 1)
    step = -(-_EACH * _CORES // full) * full

    def pack(start: int, stop: int) -> Batch:
        return interface.batch(_decoded(call, shared, sources[start:stop], start))

    stops = [*range(step, len(sources), step), len(sources)] if sources else []
    return await feed_slices(call, stops, pack, receive, is_brief=False)


def _decoded(call: Call, shared: Shared[ImageInterface], sources: list[Source], first: int) -> Item:
    """Each thread that parses a header wants the GIL. So where there are queries to protect,
    offline work is left to helper processes, or failing that to a single thread.
    """
    interface, is_offline = shared.local, call.deployment.is_offline
    is_polite = is_offline and offloading.has_queries()
    threads = _threads(os.getpid(), 1 if is_polite else _CORES, is_offline)
    may_send = is_polite and offloading.may_use_helpers()

    def start(source: Source) -> Future[Item]:
        if may_send and isinstance(source, bytes):  # an array is sent with the GIL released
            return _helpers.submit(shared, _from_array, np.frombuffer(source, np.uint8))
        if may_send and isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113
            return _helpers.submit(shared, ImageInterface.item, os.path.realpath(source))
        return threads.submit(interface.item, source)

    items = np.empty((len(sources), interface.item_size), np.uint8)
    futures = list(map(start, sources))
    try:
        for at, (source, future) in enumerate(zip(sources, futures, strict=True)):
            try:
                items[at] = call.result_of(future)
            except ImageError as error:
                raise ImageError(first + at, error.reason, name_of(source)) from None
            except HelperError as error:
                offloading.rest_helpers(error)
                items[at] = interface.item(source, first + at)
    finally:
        for future in futures:
            future.cancel()
    return items


def _from_array(interface: ImageInterface, encoded: Item) -> Item:
    return interface.item(encoded.data)


@cache
def _threads(_process: int, count: int, offline: bool) -> ThreadPoolExecutor:
    """A query never queues behind offline work. A child process makes new ones."""
    return ThreadPoolExecutor(count, f"crosslane {'offline ' if offline else ''}decoding")
