"""A real `crosslane serve` on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from crosslane.cli.serve.tei import _VARIABLES

PATIENCE = 120


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = self.until_logged("listening")["url"]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def log_text(self):
        return self._log.read_text()

    def events(self):
        *whole, _ = self.log_text().split("\n")
        return [json.loads(line) for line in whole if line.startswith("{")]

    def until_logged(self, event, **fields):
        wanted, deadline = {"event": event, **fields}.items(), time.monotonic() + PATIENCE
        while True:
            has_ended = self.process.poll() is not None
            if found := [each for each in self.events() if wanted <= each.items()]:
                return found[0]
            assert not has_ended, self.log_text()
            assert time.monotonic() < deadline, self.log_text()
            time.sleep(0.02)

    def post(self, path, **body):
        return self.http.post(path, json=body)


@contextmanager
def serving(*arguments, env=None, ready=True, program=("-m", "crosslane")):
    """`program` is what Python is given before `serve`. It is on the CPU unless told otherwise."""
    defaults = ["--port", "0", "--device", "cpu", "--precision", "fp32", "--helpers", "1"]
    command = [sys.executable, *program, "serve", *defaults, *map(str, arguments)]
    inherited = {name: value for name, value in os.environ.items() if name not in _VARIABLES}
    with tempfile.TemporaryDirectory() as folder:
        log, root = Path(folder, "log"), Path(__file__).parents[2]
        with log.open("wb") as file:
            process = subprocess.Popen(command, stderr=file, cwd=root, env=inherited | (env or {}))
        try:
            server = Server(process, log)
            with server.http:
                if ready:
                    server.until_logged("ready")
                yield server
        finally:
            process.kill()
            process.wait()
