"""A glance at a body, to tell its priority and its weight without parsing it.

That decides whose room it takes and who parses it. The parser has the last word on the priority.
"""

import re
from enum import Enum

from crosslane.server.apis import Endpoint
from crosslane.server.catalog import Catalog
from crosslane.server.images import count_images
from crosslane.server.intake import is_offline_by_default, size_of_images

_ENDS = 2048  # bytes at either end of a body, where the fields beside its inputs are
_PRIORITY = re.compile(rb'"priority"\s*:\s*([-0-9])')
_FLEX = re.compile(rb'"service_tier"\s*:\s*"flex"')
_SCORING = re.compile(rb'"(?:query|source_sentence)"\s*:')

# The most bytes, and the most strings and lists, since a rerank repeats its query for each.
_TINY = 320
_BRIEF, _BRIEF_ITEMS = 2560, 48
_SHORT, _SHORT_ITEMS = 2**14, 128
# And the most numbers in a reply.
_BRIEF_NUMBERS, _SHORT_NUMBERS = 2**12, 2**17


class Desk(Enum):
    """Who does a request's Python."""

    LOOP = "the event loop, for what takes less time than waking a helper"
    SHORT = "a helper that is kept for a few milliseconds' work"
    LONG = "the other online helpers"
    OFFLINE = "the helpers that yield"


def looks_offline(
    catalog: Catalog, endpoint: Endpoint, offline_url: bool, chunks: list[bytes], size: int
) -> bool:
    limits, weight = catalog.limits, size
    may_be_few = catalog.of_images and size_of_images(size, 1) <= limits.offline_above
    if (
        may_be_few
        and endpoint.runs_model
        and not endpoint.generates
        and (count := count_images(chunks))
    ):
        weight = size_of_images(size, count)
    if size > 2 * _ENDS:
        chunks = [chunks[0][:_ENDS], *(chunk[-_ENDS:] for chunk in chunks[-3:])]
    ends = b"".join(chunks)
    if found := _PRIORITY.search(ends):
        return found[1] not in b"-0"
    scores = endpoint.scores or (len(endpoint.requests) > 1 and bool(_SCORING.search(ends)))
    return is_offline_by_default(limits, offline_url, weight, scores) or bool(_FLEX.search(ends))


def is_tiny(chunks: list[bytes], size: int) -> bool:
    """Whether it is for the event loop, whatever its route and priority."""
    return size <= _TINY and _items(chunks) <= _BRIEF_ITEMS


def desk_to_read(endpoint: Endpoint, offline: bool, chunks: list[bytes], size: int) -> Desk:
    if offline:
        return Desk.OFFLINE
    if size > _SHORT or (items := _items(chunks)) > _SHORT_ITEMS:
        return Desk.LONG
    is_brief = size <= _BRIEF and items <= _BRIEF_ITEMS and endpoint.runs_model
    return Desk.LOOP if is_brief and not endpoint.generates else Desk.SHORT


def desk_to_write(offline: bool, numbers: int) -> Desk:
    if numbers <= _BRIEF_NUMBERS:
        return Desk.LOOP
    return Desk.OFFLINE if offline else Desk.SHORT if numbers <= _SHORT_NUMBERS else Desk.LONG


def _items(chunks: list[bytes]) -> int:
    body = b"".join(chunks)
    return body.count(b'"') // 2 + body.count(b"[")
