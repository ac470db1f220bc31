"""Where a slice of a call's texts is tokenized: here, or in a helper process.

`tokenizers` holds the GIL for milliseconds at a time, and a query would queue for its threads. So
an offline call leaves that work to a helper, once this process has queries to protect. The native
tokenizer releases the GIL, so a slice stays here unless that would hand over much of it.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from crosslane.engine.calls import Call
from crosslane.engine.dispatch import ENGINE, log
from crosslane.engine.packing import Packer
from crosslane.engine.tokenizing import OverLimit
from crosslane.helpers import HelperError, Helpers, Shared

T = TypeVar("T")
Pack = Callable[[Packer, list[str]], T]  # it must be picklable

_LEAST = 8192  # characters for `tokenizers`, which are worth the round trip
_RETRY = 60.0  # seconds, after a helper has failed

_helpers = Helpers(2, yielding=True)
_retry_at = 0.0


def pack_slice(call: Call, packer: Shared[Packer], pack: Pack[T], texts: list[str]) -> T:
    if call.deployment.is_offline and has_queries() and may_use_helpers():
        with suppress(OverLimit):
            return pack(packer.local.limited(_LEAST), texts)
        plain = list(map(str.__str__, texts))  # a helper may not know a subclass
        future: Future[T] = _helpers.submit(packer, pack, plain)
        try:
            return call.result_of(future)
        except HelperError as error:
            rest_helpers(error)
    return pack(packer.local, texts)


def has_queries() -> bool:
    return ENGINE.has_had_online_work()


def may_use_helpers() -> bool:
    return time.monotonic() >= _retry_at


def rest_helpers(error: HelperError) -> None:
    global _retry_at
    if may_use_helpers():
        _retry_at = time.monotonic() + _RETRY
        log.warning("offline work will hold up queries for a minute, since %s", error)
