"""Capturing launches as a CUDA graph, while other threads go on using the GPU."""

from collections.abc import Sequence
from threading import RLock
from typing import Any

import torch

from crosslane.backends.cuda.kernels.launch import Launch

# Held to compile, tune, capture or free. PyTorch's allocator cannot do those side by side.
setup_lock = RLock()


def capture(launches: Sequence[Launch], graph: torch.cuda.CUDAGraph, pool: Any = None) -> None:
    """Capture on the current stream. `torch.cuda.graph` would first stop the whole device.

    Graphs that never run together can share a `pool`, for what their launches borrow.
    """
    for launch in launches:  # compiling, loading and cuBLAS's allocations cannot be captured
        launch()
    torch.cuda.current_stream().synchronize()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        for launch in launches:
            launch()
    finally:
        graph.capture_end()
