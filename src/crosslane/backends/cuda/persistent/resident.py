"""Resident mode: the kernel stays on a GPU's reserved SMs, so that a query launches nothing.

`native/cuda/residence.hpp` has the protocol. A kernel that never ended would hang whatever waits
for the whole device, as freeing memory does. So even a busy one leaves now and then.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import torch

from crosslane.backends.base import Worked
from crosslane.backends.cuda import _link
from crosslane.backends.cuda.link import Runner
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats

IDLE_SECONDS = 0.05
STAY_SECONDS = 0.25


@dataclass(frozen=True)
class Home:
    """The reserved SMs of a GPU."""

    residence: _link.Residence
    stream: torch.cuda.Stream
    blocks: int
    barrier: torch.Tensor  # all that an idle kernel writes to, so that its model may be dropped
    # On the GPU: of the ring, and of the words that change for a guest and for any other batch.
    addresses: tuple[int, int, int]


class DeclinedError(DeviceError):
    pass


def order(
    residence: _link.Residence, graph: int, port: int, rows: int, *_: int
) -> tuple[float, float, float]:
    """With the first four bound, an Execute for a mapped port."""
    if (times := residence.run(graph, port, rows)) is None:
        raise DeclinedError("a guest, or another model, keeps it off the reserved SMs")
    return times


def unless_declined(resident: Runner, graph: Runner, batch: Batch, rows: Floats | None) -> Worked:
    try:
        return resident(batch, rows)
    except DeclinedError:
        return graph(batch, rows)


def once_settled(settle: Callable[[], Runner], graph: Runner) -> Runner:
    """What `settle` gives. For as long as that is declined, it is tried again at each batch."""
    with suppress(DeclinedError):
        return settle()
    settled = cache(settle)
    return partial(unless_declined, lambda batch, rows: settled()(batch, rows), graph)
