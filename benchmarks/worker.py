"""One contestant in one process, which is stopped whenever it has no request.

A stopped process cannot spin, so its thread pools take nothing from the next contestant.
"""

import signal
import sys
import time
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from benchmarks import BenchmarkError, explain
from benchmarks.processes import Launcher


class Worker:
    """Calls a `runner` in another process. After a crash or a hang, each reply repeats why."""

    def __init__(
        self, launcher: Launcher, name: str, runner: str = "benchmarks.timing:Runner"
    ) -> None:
        self._launcher = launcher
        self._connection, theirs = Pipe()
        with theirs:
            handle = theirs.fileno()
            arguments = ["-m", __name__, str(handle), runner]
            self._process = launcher.python(name, arguments, pass_fds=[handle])
        self._problem: BenchmarkError | None = None

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: object) -> None:
        if self._problem is None:
            self._deadline = time.monotonic() + self._launcher.timeout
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
                self.close(self._launcher.timed_out())
            except (EOFError, OSError):
                self._crashed()
        raise self._problem

    def close(self, problem: BenchmarkError | None = None) -> None:
        if self._problem is None:
            self._problem = problem or BenchmarkError("the worker is closed")
            self._process.end()
            self._connection.close()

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
    _serve(Connection(int(sys.argv[1])), resolve_name(sys.argv[2])())
