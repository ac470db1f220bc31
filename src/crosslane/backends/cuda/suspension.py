"""How offline work on a GPU stops for online work, and goes on.

Every model's offline graphs run on one stream, so at most one of the GPU's hardware queues is ever
blocked. Before each slice of about 0.15 ms, a graph has a checkpoint:

    marker = 1;  wait until the gate's word is 0;  marker = 0

The GPU's front end does these itself, so a suspended graph holds no SM and no time slice, and its
arena stays as it is. The marker tells the host how soon it stopped.
"""

import logging
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch

from crosslane.backends.cuda import _link
from crosslane.backends.cuda.driver import LIBRARY, Driver, MemoryOp, wait_for, write
from crosslane.backends.cuda.graphs import setup_lock
from crosslane.backends.cuda.lowering import Slicing
from crosslane.backends.cuda.streams import Place, take_stream
from crosslane.errors import DeviceError
from crosslane.preemption._gate import PAGE_BYTES
from crosslane.preemption.gates import gate_of

_SLICE_SECONDS = 0.00015
# What an SM sustains in 16 bits, by compute capability. A timing would make the size of a batch,
# and so the last bits of its results, depend on what else was running at load.
_SM_FLOPS = {(8, 0): 2.2e12, (9, 0): 4.2e12, (10, 0): 8e12}
_OTHER_SM_FLOPS = 1e12
_FP32_SLOWNESS = 12


class Suspension:
    """A GPU's gate, and this process's offline streams behind it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._driver = device, Driver()
        self._context = self._driver.context(device.index)
        self.gate = gate_of(str(device), self._driver.uuid(device.index))
        self.marker = np.frombuffer(mmap.mmap(-1, PAGE_BYTES), np.uint32, 1)
        self.marker[0] = 1
        self._offline: dict[float | None, tuple[torch.cuda.Stream, _link.Stream]] = {}
        self._addresses: tuple[int, int] | None = None  # of the word and the marker, on the GPU
        try:
            word = self._driver.share(device.index, self.gate.page.address, PAGE_BYTES)
            marker = self._driver.share(device.index, self.marker.ctypes.data, PAGE_BYTES)
            self._addresses = word, marker
        except DeviceError as error:
            logging.getLogger("crosslane").warning(
                "offline work on %s will have a low priority, but not be suspended: %s",
                device,
                error,
            )

    def online_stream(self) -> tuple[torch.cuda.Stream, _link.Stream]:
        stream = take_stream(Place(self._device, urgent=True))
        return stream, self._turns(stream, _link.Role.ONLINE)

    def offline_stream(self, reserve: float | None) -> tuple[torch.cuda.Stream, _link.Stream]:
        """Hold `setup_lock`."""
        if reserve not in self._offline:
            stream = take_stream(Place(self._device, reserve=reserve))
            gated = reserve is None and self._addresses is not None
            role = _link.Role.GATED if gated else _link.Role.UNGATED
            self._offline[reserve] = stream, self._turns(stream, role)
        return self._offline[reserve]

    def slicing(self, precision: str) -> Slicing | None:
        if self._addresses is None:
            return None
        word, marker = self._addresses
        gpu = torch.cuda.get_device_properties(self._device)
        rate = _SM_FLOPS.get((gpu.major, gpu.minor), _OTHER_SM_FLOPS) * gpu.multi_processor_count
        return Slicing(
            _SLICE_SECONDS * rate / (_FP32_SLOWNESS if precision == "fp32" else 1),
            lambda: self._capture(write(marker, 1), wait_for(word, 0), write(marker, 0)),
            lambda: self._capture(write(marker, 1)),
        )

    @contextmanager
    def drained(self) -> Iterator[None]:
        """No offline batch is on the GPU, or starts, inside the block.

        Freeing, loading a kernel and capturing can wait for every stream, with a lock that a launch
        needs. Behind a suspended stream, they would stall the query that has suspended it.
        """
        with setup_lock:
            yield from _drain(list(self._offline.values()))

    def _turns(self, stream: torch.cuda.Stream, role: _link.Role) -> _link.Stream:
        marker = self.marker.ctypes.data
        return _link.Stream(LIBRARY, self._context, stream.cuda_stream, role, self.gate, marker)

    def _capture(self, *ops: MemoryOp) -> None:
        """Launches are tried before they are captured, when no watchdog would end a wait."""
        if torch.cuda.is_current_stream_capturing():
            self._driver.enqueue(torch.cuda.current_stream().cuda_stream, *ops)


def _drain(streams: list[tuple[torch.cuda.Stream, _link.Stream]]) -> Iterator[None]:
    """Not an ExitStack, which Ctrl-C can stop between taking a turn and noting it."""
    if not streams:
        yield
        return
    stream, turns = streams[0]
    with turns:
        with suppress(RuntimeError):  # a failed GPU runs nothing
            stream.synchronize()
        yield from _drain(streams[1:])


def suspension_of(device: torch.device) -> Suspension:
    with setup_lock:
        return _suspension(device)


_suspension = cache(Suspension)
