"""Capturing a launch that may not allow it."""

import ctypes
from contextlib import suppress

import torch

from crosslane.backends.cuda.driver import Driver
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.errors import DeviceError

_THREAD_LOCAL = 1


def recorded(launch: Launch, device: torch.device) -> Launch | None:
    """The replay of a graph of it, or None on a device that has no graphs."""
    if device.type != "cuda":
        return None
    try:
        _Rehearser().rehearse(launch, torch.cuda.current_stream().cuda_stream)
    except Exception as error:
        raise DeviceError(
            f"cannot be captured in a CUDA graph ({str(error).partition(chr(10))[0]}); it must not "
            "wait for the GPU, or read a tensor on the host"
        ) from error
    graph = torch.cuda.CUDAGraph()
    capture([launch], graph)
    return graph.replay


class _Rehearser(Driver):
    """A capture that fails in PyTorch can leave its allocator and generators in mid-capture."""

    def rehearse(self, launch: Launch, stream: int) -> None:
        handle, graph = ctypes.c_void_p(stream), ctypes.c_void_p()
        self._call("cuStreamBeginCapture_v2", handle, _THREAD_LOCAL)
        try:
            launch()
        except BaseException:
            with suppress(DeviceError):  # the launch's own error says more
                self._call("cuStreamEndCapture", handle, ctypes.byref(graph))
            raise
        else:
            self._call("cuStreamEndCapture", handle, ctypes.byref(graph))
        finally:
            if graph:
                self._call("cuGraphDestroy", graph)
