"""Choosing a kernel for each op and shape: the fastest candidate that gives the right answer."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Self

import torch
import triton
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from crosslane.backends.cuda.choices import Choices
from crosslane.backends.cuda.graphs import capture
from crosslane.backends.cuda.kernels.launch import Launch, confined
from crosslane.backends.cuda.kernels.operands import Candidate, Tunable
from crosslane.backends.cuda.streams import setup_stream
from crosslane.errors import DeviceError

_REPEATS = 8
_FEW_ROWS = 1024
MAX_WORKSPACE = 2**25  # bytes. A lane's graphs share one, which is outside of its block.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# A library has no kernel for this shape, or Gluon, which is experimental, has changed.
_REFUSALS = RuntimeError, TritonError, AttributeError, TypeError

log = logging.getLogger("crosslane")


def choose(operands: Tunable) -> Candidate:
    """This may overwrite the inputs and `out`."""
    device, (winner, *others) = operands.x.device, _in_question(operands)
    if others or choices(device).get(_shape(operands)) != str(winner):
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(setup_stream(device)):
            winner = _fastest([winner, *others], operands)
        choices(device).set(_shape(operands), str(winner))
    return winner


class Foresight:
    """In the place of `choose`, it binds whatever that is going to try, and runs nothing."""

    def __init__(self) -> None:
        self._tuned: set[str] = set()

    def __call__(self, _: Tunable) -> Self:
        return self

    def bind(self, operands: Tunable) -> Launch:
        candidates, shape = _in_question(operands), _shape(operands)
        if not candidates[1:] or shape not in self._tuned:
            self._tuned.add(shape)
            for candidate in candidates:
                with suppress(*_REFUSALS):  # tuning will hear of it again
                    candidate.bind(operands)
        return lambda: None


def is_right(launch: Launch, o: Tunable) -> bool:
    """Check the first and last rows against fp64, and that every row was written."""
    o.out.fill_(torch.nan)
    launch()
    got, want = o.sample()
    tolerance = getattr(o, "tolerance", None) or TOLERANCE[getattr(o, "dtype", o.x.dtype)]
    close = (got - want).norm() <= tolerance * want.norm()
    return bool(close and o.out.sum(dtype=torch.float32).isfinite())


def workspace_of(launch: Launch) -> int:
    """The bytes that it borrows from PyTorch each time, as cuDNN does."""
    before = torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)
    launch()
    return int(torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0) - before)


def time_launch(*launches: Launch) -> float:
    """Milliseconds for one launch inside a graph, as it will run. Several take turns."""
    graph, repeated = torch.cuda.CUDAGraph(), launches * -(-_REPEATS // len(launches))
    capture(repeated, graph)
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed one is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(sorted(times)[2]) / len(repeated)


def _shape(operands: Tunable) -> str:
    """Only a large multiply is sensitive to how its tiles fall on the SMs."""
    is_large = operands.out.shape[:-1].numel() > _FEW_ROWS
    count = is_large and confined.get(torch.cuda.current_stream().cuda_stream)
    return f"{operands.shape} on {count} SMs" if count else operands.shape


def _in_question(operands: Tunable) -> Sequence[Candidate]:
    """The winner, if there has been one, or else every candidate."""
    offered, winner = operands.candidates(), choices(operands.x.device).get(_shape(operands))
    return [candidate for candidate in offered if str(candidate) == winner] or offered


def _fastest(offered: list[Candidate], operands: Tunable) -> Candidate:
    # Random weights, so that one odd checkpoint cannot sway a choice that others will use.
    trial = operands.randomized(torch.Generator(operands.x.device).manual_seed(0))
    turns = trial.cold() if hasattr(trial, "cold") else [trial]
    times, cause = {}, ""
    for candidate in offered:
        try:
            launch = candidate.bind(trial)
            usable = is_right(launch, trial)
            if usable and getattr(candidate, "borrows", False):
                usable = workspace_of(launch) <= MAX_WORKSPACE
        except OutOfResources:  # its tiles do not fit in this GPU's shared memory
            continue
        except torch.OutOfMemoryError:
            raise
        except _REFUSALS as error:
            cause = f": {str(error).partition(chr(10))[0]}"
            log.info("%s cannot do %s%s", candidate, operands.shape, cause)
            continue
        if usable:
            times[candidate] = time_launch(*map(candidate.bind, turns))
    if not times:
        raise DeviceError(f"no kernel does {operands.shape} correctly here{cause}")
    return min(times, key=times.__getitem__)


def setting(model: str) -> str:
    """The card and the libraries, which are what a timing holds for."""
    return f"{model} torch {torch.__version__} triton {triton.__version__}"


@cache
def choices(device: torch.device) -> Choices:
    return Choices(setting(torch.cuda.get_device_name(device)))
