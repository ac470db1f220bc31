"""Arena planning: buffers that are never live together share memory."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Buffer = TypeVar("Buffer", bound=Hashable)


def plan_arena(
    steps: Sequence[Iterable[Buffer]], sizes: Mapping[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset, and the arena's size.

    `steps` lists the buffers that each step reads or writes. A buffer is live from its first
    step to its last, so a step's output never overlaps its inputs. Offsets are sums of sizes,
    and so keep any alignment that all the sizes have.
    """
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, buffers in enumerate(steps):
        for buffer in buffers:
            first.setdefault(buffer, index)
            last[buffer] = index

    offsets: dict[Buffer, int] = {}
    for buffer in sorted(first, key=lambda buffer: -sizes[buffer]):
        taken = sorted(
            (offset, offset + sizes[other])
            for other, offset in offsets.items()
            if first[other] <= last[buffer] and first[buffer] <= last[other]
        )
        offset = 0
        for start, end in taken:
            if start - offset >= sizes[buffer]:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
    return offsets, max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
