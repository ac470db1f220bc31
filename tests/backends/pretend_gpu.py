"""The real cuda back end on host memory, with its kernels in Triton's interpreter.

Only streams, graphs and the native port are stood in for. A graph is its list of launches, and a
port copies just the bytes that it is told to.
"""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from crosslane.backends import Device
from crosslane.backends.cuda import backend, lanes
from crosslane.backends.cuda.kernels import conv, linear, matmul
from crosslane.backends.cuda.lowering import Slicing
from crosslane.preemption.gates import gate_of

HOST = Device("cpu", "Triton's interpreter", "none", ("fp32", "fp16"))


class Graph(list):
    def raw_cuda_graph_exec(self):
        return self


class Port:
    def __init__(self, _turns, _copies, *addresses):
        self._addresses = addresses

    def run(self, graph, bytes_in, bytes_out):
        host_in, device_in, host_out, device_out = self._addresses
        ctypes.memmove(device_in, host_in, bytes_in)
        for launch in graph:
            launch()
        ctypes.memmove(host_out, device_out, bytes_out)
        return 0, 0, 0


def choose(operands):
    """Large tiles, since the interpreter's time goes by the number of programs."""
    if isinstance(operands, linear.Operands):
        return linear.Tiles(128, 128, 128, 4, 1)
    if isinstance(operands, matmul.Operands) and len(operands.x) > 2:
        return matmul.Tiles(128, 128, 256, 4, 1)
    first = operands.candidates()[0]
    return conv.Implicit(512, 128, 128, 4, 1) if isinstance(first, conv.Implicit) else first


def pretend(monkeypatch, precision, memory=None, slice_flops=1e6):
    """A CudaBackend. Its `checkpoints` grows by one each time an offline pass reaches one."""
    stream = SimpleNamespace(device=torch.device("cpu"), cuda_stream=0, synchronize=lambda: None)
    checkpoints = []
    suspension = SimpleNamespace(
        online_stream=lambda: (stream, nullcontext()),
        offline_stream=lambda _: (stream, nullcontext()),
        slicing=lambda _: Slicing(slice_flops, lambda: checkpoints.append(None), lambda: None),
        drained=nullcontext,
        gate=gate_of("reference"),
    )
    stand_ins = {
        "suspension_of": lambda _: suspension,
        "setup_stream": lambda _: stream,
        "take_stream": lambda _: stream,
        "give_back": lambda _: None,
        "setting_up": lambda _: nullcontext(),
        "_link": SimpleNamespace(Port=Port),
        "capture": lambda launches, graph, _: graph.extend(launches),
        "choose": choose,
        "compile_ahead": lambda _: None,
        "choices": lambda _: SimpleNamespace(get=lambda _: "copied"),
        "gc": SimpleNamespace(collect=lambda: None),
    }
    for name, stand_in in stand_ins.items():
        for module in (backend, lanes):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, stand_in)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
    pretended = backend.CudaBackend(HOST, precision, memory)
    pretended.checkpoints = checkpoints
    return pretended
