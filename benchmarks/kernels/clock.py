"""What runs in the worker. A pass goes through copies of the operands that outgrow the caches."""

import time
from collections.abc import Callable
from math import ceil, prod
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import BenchmarkError, machine
from benchmarks.kernels.cases import Case, cases
from benchmarks.kernels.records import Work

_CACHES = 4  # the least that a pass moves, as a multiple of the last cache
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of the largest


class Clock:
    """Each public method is one request to a worker."""

    def open(self, device: str, small: bool) -> tuple[str, list[Work]]:
        """What it runs on, and the work."""
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
            card = torch.cuda.get_device_properties()
            self._dtype, name, cache = torch.float16, card.name, card.L2_cache_size
        else:
            self._dtype = torch.bfloat16 if "amx_bf16" in machine.cpu_flags() else torch.float32
            name, cache = f"CPU, threads: {torch.get_num_threads()}", _last_cache()
        self._least_bytes = 1 if small else _CACHES * cache
        self._cases = {case.name: case for case in cases(self._device, self._dtype, small)}
        self._made: str | None = None
        works = [
            Work(c.name, c.shape, (*c.contestants,), c.elements * self._dtype.itemsize, c.flops)
            for c in self._cases.values()
        ]
        return f"{name}, {str(self._dtype).removeprefix('torch.')}", works

    def measure(self, work: Work, contestant: str, rounds: int, seconds: float) -> list[float]:
        """The seconds for one call, in each round. The results that were timed are checked."""
        case = self._cases[work.name]
        if self._made != work.name:
            self._made, self._copies = None, []  # frees the last ones first
            torch.manual_seed(0)
            first, count = self._operands(case), ceil(self._least_bytes / work.bytes)
            self._copies = [first, *([t.clone() for t in first] for _ in range(count - 1))]
            self._expected = next(iter(case.contestants.values()))(*(t.float() for t in first))
            self._made = work.name

        kernel, results = case.contestants[contestant], []

        def one_pass() -> None:
            results.clear()  # and not sooner, or each call would write to the same, cached memory
            results.extend(kernel(*operands) for operands in self._copies)

        one_pass()  # compiles and tunes
        clock = _graph_clock(one_pass) if self._device.type == "cuda" else _wall_clock(one_pass)
        passes = ceil(seconds / rounds / clock(1))
        times = [clock(passes) / passes / len(self._copies) for _ in range(rounds)]
        _check(results[-1], self._expected)
        return times

    def ping(self) -> None:
        """It raises if a fault, or a capture that failed, has left the GPU unusable."""
        torch.cuda.empty_cache()
        torch.rand(1, device=self._device).item()

    def _operands(self, case: Case) -> list[Tensor]:
        tensors = [torch.randn(shape, device=self._device) for shape in case.operands]
        if len(tensors) == 3 and tensors[1].ndim > 1:  # a weight
            tensors[1] *= prod(case.operands[1][1:]) ** -0.5
        layouts = {4: torch.channels_last}
        return [t.to(self._dtype, memory_format=layouts.get(t.ndim)) for t in tensors]


def _check(got: Tensor, want: Tensor) -> None:
    if got.shape != want.shape:
        raise BenchmarkError(f"wrong result: its shape is {[*got.shape]}, not {[*want.shape]}")
    error = float((got - want).abs().max() / want.abs().max())
    if not error <= _TOLERANCE[got.dtype]:
        raise BenchmarkError(f"wrong result: it is off by {error:.2g} of the largest value")


def _wall_clock(one_pass: Callable[[], None]) -> Callable[[int], float]:
    def clock(passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            one_pass()
        return time.perf_counter() - start

    return clock


def _graph_clock(one_pass: Callable[[], None]) -> Callable[[int], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        one_pass()

    def clock(passes: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed ones are submitted
        start.record()
        for _ in range(passes):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return clock


def _last_cache() -> int:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(file.read_text().strip(" K\n")) * 1024 for file in files), default=2**26)
