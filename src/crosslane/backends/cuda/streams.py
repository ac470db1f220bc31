"""Streams that nobody else has.

PyTorch deals its 32 streams out in turn, so two holders can get the same one. That is unsafe here:
one would replay while the other captures, and freeing a graph frees the cuBLAS workspace of the
stream that captured it, which that stream's other graphs still use.
"""

from collections import defaultdict
from functools import cache

import torch

from crosslane.backends.cuda.driver import Driver

# Never destroyed, because PyTorch's allocator remembers the stream of each block.
_spare: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def take_stream(device: torch.device) -> torch.cuda.Stream:
    try:
        return _spare[device].pop()
    except IndexError:
        return torch.cuda.ExternalStream(Driver().create_stream(device.index), device)


@cache
def setup_stream(device: torch.device) -> torch.cuda.Stream:
    """For uploading and tuning. It is no lane's, because the graphs that are timed are freed."""
    return take_stream(device)


def give_back(stream: torch.cuda.Stream) -> None:
    """Call once the graphs that were captured on it are gone."""
    _spare[stream.device].append(stream)
