"""Starts contestants' processes, each in a group of its own, with a log and a time limit."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import BenchmarkError

_ROOT = Path(__file__).parent.parent
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


class Process(subprocess.Popen[bytes]):
    log: Path

    def signal_group(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def end(self) -> None:
        self.signal_group(signal.SIGKILL)
        self.wait()

    def failure(self) -> BenchmarkError:
        """Why a process that has ended gave no result."""
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return BenchmarkError(f"ended with status {self.returncode}: {last_line[:200]}")


@dataclass(frozen=True)
class Launcher:
    logs: Path
    timeout: float  # seconds, for any one step
    variables: Mapping[str, str]

    def python(self, name: str, arguments: Sequence[str | Path], **options: Any) -> Process:
        paths = filter(None, (str(_ROOT), os.environ.get("PYTHONPATH")))
        variables = {**os.environ, **_OFFLINE, **self.variables}
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        self.logs.mkdir(parents=True, exist_ok=True)
        log = self.logs / f"{name}.log"
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = Process(
                [sys.executable, *arguments], env=variables, process_group=0, **streams | options
            )
        process.log = log
        return process

    def timed_out(self) -> BenchmarkError:
        return BenchmarkError(f"gave no answer in {self.timeout:g} s; see --timeout")
