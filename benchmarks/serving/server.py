"""A `crosslane serve` in its own process, which logs to a file."""

import json
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from benchmarks.processes import Launcher
from benchmarks.serving.wire import Address

_TO_EXIT = 3  # seconds


class Server:
    def __init__(self, launcher: Launcher, name: str, arguments: Sequence[str]) -> None:
        self._launcher = launcher
        command = ["-m", "crosslane", "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
        self.process = launcher.python(name, command)

    def until_ready(self) -> Address:
        deadline = time.monotonic() + self._launcher.timeout
        while "ready" not in (events := self._events()):
            if self.process.poll() is not None:
                raise self.process.failure()
            if time.monotonic() > deadline:
                raise self._launcher.timed_out()
            time.sleep(0.05)
        url = urlsplit(events["listening"]["url"])
        return url.hostname, url.port

    def close(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_TO_EXIT)
        self.process.end()

    def _events(self) -> dict[str, dict[str, Any]]:
        *whole, _ = self.process.log.read_text(errors="replace").split("\n")
        events = [json.loads(line) for line in whole if line.startswith('{"')]
        return {event["event"]: event for event in events}
