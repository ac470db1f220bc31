"""How long AMD's driver takes to suspend and resume a guest: `python -m benchmarks.amd_latency`."""

import argparse
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from benchmarks import BenchmarkError
from crosslane.preemption.amd import guest, guest_setup

_PAUSE = 0.005  # seconds before each call, in which the GPU fills up or goes quiet
_SIDE = 4096


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.amd_latency", description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="PyTorch's index (default: 0)")
    parser.add_argument("--rounds", type=int, default=500, help="for each load (default: 500)")
    options = parser.parse_args(arguments)
    if not 1 <= options.rounds <= 1_000_000:
        parser.error("--rounds must be from 1 to 1,000,000")
    try:
        if not guest_setup.find_gpus():
            raise BenchmarkError("KFD lists no AMD GPU; load the amdgpu driver")
        name, work = _load(options.gpu)
        work()
        idle = _measure(options.rounds)
        with _repeating(work):
            busy = _measure(options.rounds)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    print(f"{name}, Linux {os.uname().release}, {options.rounds} rounds\n")
    print("| GPU | Queues | Call | p50 (ms) | p99 (ms) | Longest (ms) |\n|---|---|---|---|---|---|")
    for state, (queues, seconds) in {"idle": idle, "busy": busy}.items():
        for call, times in zip(["suspend", "resume"], seconds.T, strict=True):
            figures = " | ".join(f"{1e3 * time:.3f}" for time in np.quantile(times, [0.5, 0.99, 1]))
            print(f"| {state} | {queues} | {call} | {figures} |")


def _load(index: int) -> tuple[str, Callable[[], None]]:
    """The GPU's name, and a call that runs some fp16 products on it."""
    try:
        import torch
    except ImportError:
        raise BenchmarkError("PyTorch is not installed; install its ROCm build") from None
    if not torch.version.hip:
        raise BenchmarkError("this PyTorch is not built for ROCm; install its ROCm build")
    if not 0 <= index < torch.cuda.device_count():
        raise BenchmarkError(f"PyTorch sees no GPU {index}; check --gpu, and access to /dev/kfd")
    matrix = torch.randn(_SIDE, _SIDE, dtype=torch.float16, device=f"cuda:{index}")

    def work() -> None:
        for _ in range(100):
            matrix @ matrix
        torch.cuda.synchronize(index)

    return f"{torch.cuda.get_device_name(index)}, ROCm {torch.version.hip}", work


@contextmanager
def _repeating(work: Callable[[], None]) -> Iterator[None]:
    is_done = threading.Event()

    def repeat() -> None:
        while not is_done.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            is_done.set()
        running.result()


def _measure(rounds: int) -> tuple[int, NDArray[np.float64]]:
    """The number of queues, and the seconds of each round's two ioctls."""
    measure = guest.library().crosslane_amd_measure
    measure.restype = ctypes.c_char_p
    seconds, queues = np.zeros((rounds, 2)), ctypes.c_int()
    device, pause = os.fsencode(guest_setup.DEVICE), ctypes.c_double(_PAUSE)
    if problem := measure(device, rounds, pause, seconds.ctypes, ctypes.byref(queues)):
        raise BenchmarkError(os.fsdecode(problem))
    return queues.value, seconds


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the last round
    main()
