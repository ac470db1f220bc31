"""Choosing a Linear kernel for each shape: the fastest candidate that gives the right answer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton.runtime.errors import OutOfResources

from crosslane.backends.cuda.choices import Choices
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.kernels.launch import Launch, confined
from crosslane.backends.cuda.kernels.linear import Candidate, Operands, candidates
from crosslane.backends.cuda.streams import setup_stream
from crosslane.errors import DeviceError
from crosslane.program import Activation

_REPEATS = 8
_FEW_ROWS = 1024
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.SILU: functional.silu,
    Activation.TANH: torch.tanh,
}


def choose(operands: Operands) -> Candidate:
    """This may overwrite `x` and `out`."""
    device, (rows, depth) = operands.x.device, operands.x.shape
    offered = {str(candidate): candidate for candidate in candidates(operands)}
    shape = (
        f"linear {triton.next_power_of_2(rows)}x{depth}x{len(operands.weight)} "
        f"{operands.x.dtype} {operands.activation.name}"
    )
    # Only a large multiply is sensitive to how its tiles fall on the SMs.
    if rows > _FEW_ROWS and (count := confined.get(torch.cuda.current_stream().cuda_stream)):
        shape += f" on {count} SMs"
    winner = choices(device).get(shape)
    if not (isinstance(winner, str) and winner in offered):
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(setup_stream(device)):
            winner = str(_fastest(list(offered.values()), operands))
        choices(device).set(shape, winner)
    return offered[winner]


def is_right(launch: Launch, o: Operands) -> bool:
    """Check the first and last rows against fp64, and that every row was written."""
    o.out.fill_(torch.nan)
    launch()
    x, got = (torch.cat([t[:64], t[-64:]]).double() for t in (o.x, o.out))
    want = _ACTIVATIONS[o.activation](x @ o.weight.double().T + o.bias.double())
    close = (got - want).norm() <= _TOLERANCE[o.x.dtype] * want.norm()
    return bool(close and o.out.sum(dtype=torch.float32).isfinite())


def time_launch(launch: Launch) -> float:
    """Milliseconds for one launch inside a graph, as it will run."""
    graph = torch.cuda.CUDAGraph()
    capture([launch] * _REPEATS, graph)
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed one is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(sorted(times)[2]) / _REPEATS


def _fastest(offered: list[Candidate], operands: Operands) -> Candidate:
    # Random weights, so that one odd checkpoint cannot sway a choice that others will use.
    random = torch.Generator(operands.x.device).manual_seed(0)
    weight, bias = torch.empty_like(operands.weight), torch.empty_like(operands.bias)
    weight.normal_(std=weight.shape[1] ** -0.5, generator=random)
    bias.normal_(generator=random)
    operands.x.normal_(generator=random)
    trial = replace(operands, weight=weight, bias=bias)

    times = {}
    for candidate in offered:
        launch = candidate.bind(trial)
        try:
            if is_right(launch, trial):
                times[candidate] = time_launch(launch)
        except OutOfResources:  # its tiles do not fit in this GPU's shared memory
            continue
    if not times:
        raise DeviceError(f"no kernel multiplies by a {tuple(weight.shape)} weight correctly here")
    return min(times, key=times.__getitem__)


def setting(model: str) -> str:
    """The card and the libraries, which are what a timing holds for."""
    return f"{model} torch {torch.__version__} triton {triton.__version__}"


@cache
def choices(device: torch.device) -> Choices:
    return Choices(setting(torch.cuda.get_device_name(device)))
