"""An unrelated process that saturates the GPU with plain PyTorch matmuls, and pauses on request."""

import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks import BenchmarkError

_SIZES = {"cuda": 8192, "cpu": 512}  # of the square matrices; the CPU is for a dry run
_CHUNK = 2  # matmuls. One chunk is always queued behind the one that is running.


class Mark(NamedTuple):
    time: float  # `time.monotonic` is the same clock in every process
    flops: int  # done by then


class Hog:
    """It starts paused, and stays in this process's group so as to be ended with it."""

    def __init__(self, device: str, sleeps: bool) -> None:
        """As in any PyTorch script, a CPU spins while it waits for the GPU, unless it `sleeps`."""
        self._connection, theirs = Pipe()
        with theirs:
            handle = theirs.fileno()
            command = [sys.executable, "-m", __name__, str(handle), device, str(int(sleeps))]
            self._process = subprocess.Popen(command, pass_fds=[handle])

    def run(self) -> Mark:
        """Start, or go on."""
        return self._ask(True)

    def pause(self) -> Mark:
        """Returns once the GPU has none of its work."""
        return self._ask(False)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _ask(self, running: bool) -> Mark:
        try:
            self._connection.send(running)
            return Mark(*self._connection.recv())
        except (EOFError, OSError):
            raise BenchmarkError(f"the hog ended with status {self._process.wait()}") from None


def teraflops(start: Mark, end: Mark) -> float:
    return (end.flops - start.flops) / (end.time - start.time) / 1e12


def _serve(connection: Connection, device: str, sleeps: bool) -> None:
    import torch

    torch.set_num_threads(1)
    size, on_gpu = _SIZES[device], device == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    a, b, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    in_flight = []

    def launch() -> None:
        for _ in range(_CHUNK):
            torch.matmul(a, b, out=out)
        event = torch.cuda.Event(blocking=sleeps) if on_gpu else torch.cpu.Event()
        event.record()
        in_flight.append(event)

    def finish(leaving: int) -> int:
        done = 0
        while len(in_flight) > leaving:
            in_flight.pop(0).synchronize()
            done += _CHUNK * 2 * size**3
        return done

    launch()  # loads the library and its kernel
    flops, running = finish(leaving=0), False
    while True:
        if not running or connection.poll():
            if not (running := connection.recv()):
                flops += finish(leaving=0)
            connection.send((time.monotonic(), flops))
        if running:
            launch()
            flops += finish(leaving=1)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2], sys.argv[3] == "1")
