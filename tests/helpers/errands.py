"""What the tests give helpers to do. It has to be importable there."""

import os
import signal
from pathlib import Path

from crosslane.errors import TextError


class Noted:
    """Adds a line to a file when it is made, and another when it is dropped."""

    def __init__(self, path):
        self._path = Path(path)
        self._note("made")

    def __reduce__(self):
        return Noted, (self._path,)

    def __del__(self):
        self._note("dropped")

    def _note(self, what):
        with self._path.open("a") as file:
            file.write(f"{what} {os.getpid()}\n")


def echo(_shared, value):
    return value


def whoami(_shared):
    return os.getpid()


def refuse(_shared):
    raise TextError(3, "is no good")


def die(_shared):
    os.kill(os.getpid(), signal.SIGKILL)
