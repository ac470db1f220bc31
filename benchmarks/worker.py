"""One contestant in one process, which is stopped whenever it has no request.

A stopped process cannot spin, so its thread pools take nothing from the next contestant.
"""

import faulthandler
import math
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from benchmarks import BenchmarkError, explain
from benchmarks.processes import Launcher

_LAST_WORDS = 0.2  # seconds, for a worker that has hung to log its threads' stacks


class Worker:
    """Calls a `runner` in another process. After a crash or a hang, each reply repeats why."""

    def __init__(
        self,
        launcher: Launcher,
        name: str,
        runner: str = "benchmarks.timing:Runner",
        wrapper: Sequence[str] = (),
    ) -> None:
        """`wrapper` is Python's arguments for a program that runs the command which follows."""
        self._launcher = launcher
        self._connection, theirs = Pipe()
        with theirs:
            handle = theirs.fileno()
            arguments = ["-m", __name__, str(handle), runner]
            if wrapper:
                arguments = [*wrapper, sys.executable, *arguments]
            self._process = launcher.python(name, arguments, pass_fds=[handle])
        self._problem: BenchmarkError | None = None

    @property
    def is_closed(self) -> bool:
        return self._problem is not None

    def call(self, method: str, *arguments: object, within: float = math.inf) -> Any:
        self.send(method, *arguments, within=within)
        return self.receive()

    def send(self, method: str, *arguments: object, within: float = math.inf) -> None:
        """`within` shortens the launcher's time limit."""
        if self._problem is None:
            self._limit = min(within, self._launcher.timeout)
            self._deadline = time.monotonic() + self._limit
            self._process.signal_group(signal.SIGCONT)
            try:
                self._connection.send((method, arguments))
            except OSError:
                self._crashed()

    def receive(self) -> Any:
        if self._problem is None:
            try:
                if self._connection.poll(max(self._deadline - time.monotonic(), 0)):
                    reply = self._connection.recv()
                    self._process.signal_group(signal.SIGSTOP)
                    if isinstance(reply, BenchmarkError):
                        raise reply
                    return reply
                self._hung()
            except (EOFError, OSError):
                self._crashed()
        raise self._problem

    def close(self, problem: BenchmarkError | None = None) -> None:
        if self._problem is None:
            self._problem = problem or BenchmarkError("the worker is closed")
            self._process.end()
            self._connection.close()

    def _hung(self) -> None:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(_LAST_WORDS)
        if self._limit == self._launcher.timeout:
            self.close(self._launcher.timed_out())
        self.close(BenchmarkError(f"hung for {self._limit:.0f} s; see {self._process.log.name}"))

    def _crashed(self) -> None:
        self._process.end()
        self.close(self._process.failure())


def _serve(connection: Connection, runner: object) -> None:
    while True:
        method, arguments = connection.recv()
        try:
            reply = getattr(runner, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = BenchmarkError(explain(error))
        connection.send(reply)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    _serve(Connection(int(sys.argv[1])), resolve_name(sys.argv[2])())
