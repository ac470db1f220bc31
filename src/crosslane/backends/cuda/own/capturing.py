"""Capturing a launch that may not allow it."""

import torch

from crosslane.backends.cuda.discovery import open_runtime
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.errors import DeviceError


def recorded(launch: Launch, device: torch.device) -> Launch | None:
    """The replay of a graph of it, or None on a device that has no graphs."""
    if device.type != "cuda":
        return None
    try:
        open_runtime().rehearse(launch, torch.cuda.current_stream().cuda_stream)
    except Exception as error:
        raise DeviceError(
            f"cannot be captured in a CUDA graph ({str(error).partition(chr(10))[0]}); it must not "
            "wait for the GPU, or read a tensor on the host"
        ) from error
    graph = torch.cuda.CUDAGraph()
    capture([launch], graph)
    return graph.replay
