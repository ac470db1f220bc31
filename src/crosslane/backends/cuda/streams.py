"""Streams that nobody else has.

PyTorch deals its 32 streams out in turn, so two holders can get the same one. That is unsafe here:
one would replay while the other captures, and freeing a graph frees the cuBLAS workspace of the
stream that captured it, which that stream's other graphs still use.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import torch

from crosslane.backends.cuda.discovery import open_runtime
from crosslane.backends.cuda.kernels.launch import confined
from crosslane.preemption.guest import exempt


@dataclass(frozen=True)
class Place:
    """Where a stream's kernels run, and how soon."""

    device: torch.device
    urgent: bool = False  # its blocks are started before any others that are waiting
    reserve: float | None = None  # the share of the SMs that it keeps off


# Never destroyed, because PyTorch's allocator remembers the stream of each block.
_spare: dict[Place, list[torch.cuda.Stream]] = defaultdict(list)
_places: dict[int, Place] = {}  # by the stream's handle
_partition = cache(lambda index, reserve: open_runtime().partition(index, reserve))


def take_stream(place: Place) -> torch.cuda.Stream:
    try:
        return _spare[place].pop()
    except IndexError:
        pass
    index = place.device.index
    partition, count = _partition(index, place.reserve) if place.reserve else (None, 0)
    handle = open_runtime().create_stream(index, place.urgent, partition)
    _places[handle] = place
    if count:
        confined[handle] = count
    exempt(handle)
    return torch.cuda.ExternalStream(handle, place.device)


def setup_stream(device: torch.device) -> torch.cuda.Stream:
    """For uploading and tuning, on the same SMs as the current stream.

    It is no lane's, because the graphs that are timed are freed.
    """
    current = _places.get(torch.cuda.current_stream(device).cuda_stream)
    return _setup_stream(Place(device, reserve=current.reserve if current else None))


_setup_stream = cache(take_stream)


def give_back(stream: torch.cuda.Stream) -> None:
    """Call once the graphs that were captured on it are gone."""
    _spare[_places[stream.cuda_stream]].append(stream)
