"""Measurements of whole processes: the time to a first vector, and the growth with a file."""

import json
import os
import re
import select
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import BenchmarkError
from benchmarks.contestants import Contestant
from benchmarks.models import Checkpoint
from benchmarks.processes import Launcher
from benchmarks.prose import Prose
from benchmarks.races import REFERENCE, check, recording
from benchmarks.results import Figure, Unit
from benchmarks.worker import Worker
from benchmarks.workloads import CHECKED_TEXTS, QUERY_LENGTH, Kind, Workload

_FIRST_VECTOR = {
    "crosslane": """
import sys, crosslane
folder, device, text = sys.argv[1:]
print(crosslane.load(folder, device=device).embed([text]).tolist(), flush=True)
""",
    "sentence-transformers": """
import sys, sentence_transformers
folder, device, text = sys.argv[1:]
model = sentence_transformers.SentenceTransformer(folder, device=device)
print(model.encode([text]).tolist(), flush=True)
""",
}
_POLL_SECONDS = 0.02
_SUMMARY = re.compile(r"^Embedded .* on (.*) \(([\d.]+) s, ", re.MULTILINE)


class Embedded(NamedTuple):
    seconds: float  # as the summary gives them
    devices: str
    wall: float  # the seconds of the whole process


def embed(launcher: Launcher, name: str, arguments: list[str | Path]) -> Embedded:
    """Run `crosslane embed`."""
    start = time.perf_counter()
    process = launcher.python(name, ["-m", "crosslane", "embed", *arguments])
    try:
        process.wait(launcher.timeout)
    except subprocess.TimeoutExpired:
        raise launcher.timed_out() from None
    finally:
        process.end()
    wall = time.perf_counter() - start
    summary = _SUMMARY.search(process.log.read_text(errors="replace"))
    if process.returncode or summary is None:
        raise process.failure()
    return Embedded(max(float(summary[2]), 0.01), summary[1], wall)


def startup(
    launcher: Launcher, checkpoint: Checkpoint, contestants: tuple[Contestant, ...], rounds: int
) -> list[Figure]:
    """From the start of Python to a printed vector, after one start that fills every cache."""
    texts = Prose(checkpoint.tokenizer(), "startup").write([QUERY_LENGTH])
    figures = {contestant: Figure() for contestant in contestants}
    expected = reference(launcher, checkpoint, texts)
    for timed in [False] + [True] * rounds:
        for contestant, figure in figures.items():
            if figure.problem is None:
                with recording(figure):
                    seconds, vectors = _start(launcher, checkpoint, contestant, texts[0], timed)
                    if timed:
                        figure.rounds.append(seconds)
                        figure.cost = median(figure.rounds)
                        check(figure, vectors, expected, "bf16")
    return list(figures.values())


def scaling(
    launcher: Launcher, checkpoint: Checkpoint, counts: list[int]
) -> list[tuple[Figure, Figure]]:
    """The time and the peak memory of `crosslane embed` on the CPU, for each count of lines.

    The lines are short, since it is with the rows that a leak would grow.
    """
    prose = Prose(checkpoint.tokenizer(), "scaling")
    files = [prose.write(12 + row % 17 for row in range(count)) for count in counts]
    ends = [texts[-CHECKED_TEXTS:] for texts in files]
    references = [reference(launcher, checkpoint, texts) for texts in ends]
    results = []
    for texts, expected in zip(files, references, strict=True):
        elapsed, memory = Figure(), Figure(unit=Unit.BYTES)
        with recording(elapsed), tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "texts.txt"), Path(folder, "vectors.npy")
            source.write_text("\n".join(texts) + "\n", encoding="utf-8")
            command = ["-m", "crosslane", "embed", checkpoint.folder, source, "-o", output]
            elapsed.cost, memory.cost = _watch(launcher, [*command, "--device", "cpu"])
            vectors = np.load(output)
            if len(vectors) != len(texts):
                raise BenchmarkError(f"wrote {len(vectors)} vectors for {len(texts)} lines")
            check(elapsed, vectors[-CHECKED_TEXTS:], expected, "bf16")
        memory.problem = elapsed.problem
        results.append((elapsed, memory))
    return results


def reference(
    launcher: Launcher, checkpoint: Checkpoint, texts: list[str]
) -> NDArray[np.float32] | BenchmarkError:
    worker = Worker(launcher, "reference")
    try:
        worker.call("load", REFERENCE, checkpoint, [Workload(Kind.BULK, [], 0)])
        return worker.call("embed", texts)
    except BenchmarkError as error:
        return error
    finally:
        worker.close()


def _start(
    launcher: Launcher, checkpoint: Checkpoint, contestant: Contestant, text: str, timed: bool
) -> tuple[float, NDArray[np.float32]]:
    name = f"startup-{contestant.device}-{contestant.engine}"
    script = _FIRST_VECTOR[contestant.engine]
    arguments = ["-c", script, checkpoint.folder, contestant.device, text]
    start = time.perf_counter()
    with launcher.python(name, arguments, stdout=subprocess.PIPE) as process:
        try:
            if not select.select([process.stdout], [], [], launcher.timeout)[0]:
                raise launcher.timed_out()
            line = process.stdout.readline()
            seconds = time.perf_counter() - start
            if not (timed and line):  # a first start may write its caches as it exits
                process.wait(launcher.timeout)
            return seconds, np.array(json.loads(line), np.float32)
        except subprocess.TimeoutExpired:
            raise launcher.timed_out() from None
        except ValueError:
            raise process.failure() from None
        finally:
            process.end()


def _watch(launcher: Launcher, arguments: list[str | Path]) -> tuple[float, int]:
    """Run a command. Return its seconds, and the peak bytes of it and its children together."""
    peak = 0
    start = time.perf_counter()
    process = launcher.python("scaling", arguments)
    try:
        while process.poll() is None:
            if time.perf_counter() - start > launcher.timeout:
                raise launcher.timed_out()
            peak = max(peak, _peak_bytes(process.pid))
            time.sleep(_POLL_SECONDS)
        seconds = time.perf_counter() - start
    finally:
        process.end()
    if process.returncode:
        raise process.failure()
    return seconds, peak


def _peak_bytes(group: int) -> int:
    """From /proc, since getrusage adds no children, and starts a child at its parent's peak."""
    total = 0
    for folder in Path("/proc").iterdir():
        with suppress(OSError, IndexError):  # it has just ended
            if folder.name.isdigit() and os.getpgid(int(folder.name)) == group:
                total += int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return total
