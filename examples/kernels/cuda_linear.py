"""A fused linear in CUDA C++: the three kernels of linear.cu, which NVRTC compiles at first use.

pip install "cuda-core[cu13]" nvidia-cuda-runtime nvidia-cuda-crt
"""

import os
from functools import cache
from math import ceil
from pathlib import Path

import numpy as np
import torch
from cuda import core, pathfinder

SOURCE = Path(__file__).with_name("linear.cu")
ACTIVATIONS = ("none", "relu", "gelu")


@cache
def build(major, minor):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    headers = [pathfinder.find_nvidia_header_directory("cudart"), toolkit]
    options = core.ProgramOptions(
        name=str(SOURCE),
        arch=f"sm_{major}{minor}",
        include_path=[str(folder) for folder in headers if folder],
        lineinfo=True,  # for Nsight Compute's source view
    )
    return core.Program(SOURCE.read_text(), "c++", options).compile("cubin")


def launch(cubin, name, grid, threads, *arguments):
    """On PyTorch's current stream. A tensor goes as its address, and an integer in 32 bits."""
    stream = core.Stream.from_handle(torch.cuda.current_stream().cuda_stream)
    values = (each.data_ptr() if torch.is_tensor(each) else np.int32(each) for each in arguments)
    core.launch(
        stream, core.LaunchConfig(grid=grid, block=threads), cubin.get_kernel(name), *values
    )


def _run(name, tile, threads, multiple, out, x, weight, bias, activation):
    (rows, depth), columns = x.shape, len(weight)
    if not x.is_cuda or x.dtype != torch.float16:
        return NotImplemented
    if activation not in ACTIVATIONS or depth % multiple:
        return NotImplemented
    cubin = build(*torch.cuda.get_device_capability())
    grid = ceil(columns / tile), ceil(rows / tile)
    sizes = rows, columns, depth, ACTIVATIONS.index(activation)
    return launch(cubin, name, grid, threads, out, x, weight, bias, *sizes)


def naive(out, x, weight, bias, activation):
    return _run("naive", 32, 1024, 1, out, x, weight, bias, activation)


def tiled(out, x, weight, bias, activation):
    return _run("tiled", 32, 1024, 1, out, x, weight, bias, activation)


def linear(out, x, weight, bias, activation):
    return _run("tensor_core", 128, 256, 8, out, x, weight, bias, activation)


if __name__ == "__main__":  # one launch of each, for a profiler
    out, x, weight = torch.randn(3, 4096, 4096, dtype=torch.float16, device="cuda")
    for kernel in (naive, tiled, linear):
        kernel(out, x, weight, weight[0], "relu")
    torch.cuda.synchronize()
