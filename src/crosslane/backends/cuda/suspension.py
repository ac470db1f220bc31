"""How offline work on a GPU stops for online work, and goes on.

Every model's offline graphs run on one stream, so at most one of the GPU's hardware queues is ever
blocked. Before each slice of about 0.15 ms, a graph has a checkpoint:

    marker = 1;  wait until the gate's word is 0;  marker = 0

The GPU's front end does these itself, so a suspended graph holds no SM and no time slice, and its
arena stays as it is. The marker tells the host how soon it stopped.

HIP's wait is a kernel that spins, and a capture does not record it. So on AMD the host has the
checkpoint, before each graph, and a whole batch is kept short.
"""

import logging
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch

from crosslane.backends.cuda import _link, capabilities
from crosslane.backends.cuda.discovery import open_runtime
from crosslane.backends.cuda.driver import Driver, MemoryOp, wait_for, write
from crosslane.backends.cuda.graphs import setup_lock
from crosslane.backends.cuda.lowering import Slicing
from crosslane.backends.cuda.persistent.resident import IDLE_SECONDS, STAY_SECONDS, Home
from crosslane.backends.cuda.persistent.source import new_barrier
from crosslane.backends.cuda.streams import Place, take_stream
from crosslane.errors import DeviceError
from crosslane.preemption._gate import PAGE_BYTES
from crosslane.preemption.gates import gate_of
from crosslane.preemption.guest import exempt

_SLICE_SECONDS = 0.00015
_BATCH_SECONDS = 0.002  # where the host waits
_FP32_SLOWNESS = 12


class Suspension:
    """A GPU's gate, and this process's offline streams behind it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, open_runtime()
        self._context = self._runtime.context(device.index)
        self.gate = gate_of(str(device), self._runtime.uuid(device.index))
        self.marker = np.frombuffer(mmap.mmap(-1, PAGE_BYTES), np.uint32, 1)
        self.marker[0] = 1
        self._offline: dict[float | None, tuple[torch.cuda.Stream, _link.Stream]] = {}
        self._homes: dict[float, tuple[Home, mmap.mmap]] = {}
        self._addresses: tuple[int, int] | None = None  # of the word and the marker, on the GPU
        self._role = _link.Role.PACED  # of an offline stream that has every SM
        if not isinstance(self._runtime, Driver):
            return
        self._driver = self._runtime
        try:
            word = self._driver.share(device.index, self.gate.page.address, PAGE_BYTES)
            marker = self._driver.share(device.index, self.marker.ctypes.data, PAGE_BYTES)
            self._addresses, self._role = (word, marker), _link.Role.GATED
        except DeviceError as error:
            self._role = _link.Role.UNGATED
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
            role = self._role if reserve is None else _link.Role.UNGATED
            self._offline[reserve] = stream, self._turns(stream, role)
        return self._offline[reserve]

    def home(self, reserve: float) -> Home | None:
        """For resident kernels, if they could see a guest come. Hold `setup_lock`."""
        if self._addresses is None:
            return None
        if reserve not in self._homes:
            index, page = self._device.index, mmap.mmap(-1, PAGE_BYTES)
            partition, blocks = self._driver.partition(index, reserve, reserved=True)
            handle = self._driver.create_stream(index, True, partition)
            exempt(handle)
            stream, ring = torch.cuda.ExternalStream(handle, self._device), _address(page)
            turns = self._turns(stream, _link.Role.ONLINE)
            residence = _link.Residence(turns, ring, IDLE_SECONDS, STAY_SECONDS)
            addresses = (
                self._driver.share(index, ring, PAGE_BYTES),
                self._addresses[0] + self.gate.page.wanted_until_offset,
                self._addresses[1] + _link.LAUNCHES_OFFSET,
            )
            home = Home(residence, stream, blocks, new_barrier(self._device), addresses)
            self._homes[reserve] = home, page
        return self._homes[reserve][0]

    def slicing(self, precision: str) -> Slicing | None:
        if self._addresses is None:
            return None
        word, marker = self._addresses
        return Slicing(
            self._flops_in(_SLICE_SECONDS, precision),
            lambda: self._capture(write(marker, 1), wait_for(word, 0), write(marker, 0)),
            lambda: self._capture(write(marker, 1)),
        )

    def batch_flops(self, precision: str) -> float:
        """The most in an offline pass that has no slices."""
        paced = self._role is _link.Role.PACED
        return self._flops_in(_BATCH_SECONDS, precision) if paced else math.inf

    @contextmanager
    def drained(self) -> Iterator[None]:
        """No offline batch or resident kernel is on the GPU, or starts, inside the block.

        Freeing, loading a kernel and capturing can wait for every stream, with a lock that a launch
        needs. Behind a suspended stream, they would stall the query that has suspended it.
        """
        with setup_lock:
            homes = ((home.stream, home.residence) for home, _ in self._homes.values())
            yield from _drain([*self._offline.values(), *homes])

    def _flops_in(self, seconds: float, precision: str) -> float:
        count: int = torch.cuda.get_device_properties(self._device).multi_processor_count
        rate = capabilities.of(self._device).flops * count
        return seconds * rate / (_FP32_SLOWNESS if precision == "fp32" else 1)

    def _turns(self, stream: torch.cuda.Stream, role: _link.Role) -> _link.Stream:
        path, marker = self._runtime.path, self.marker.ctypes.data
        return _link.Stream(path, self._context, stream.cuda_stream, role, self.gate, marker)

    def _capture(self, *ops: MemoryOp) -> None:
        """Launches are tried before they are captured, when no watchdog would end a wait."""
        if torch.cuda.is_current_stream_capturing():
            self._driver.enqueue(torch.cuda.current_stream().cuda_stream, *ops)


def _address(page: mmap.mmap) -> int:
    return np.frombuffer(page, np.uint8).ctypes.data


def _drain(
    streams: list[tuple[torch.cuda.Stream, _link.Stream | _link.Residence]],
) -> Iterator[None]:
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
