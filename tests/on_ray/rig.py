"""Inputs, and a view from outside of the processes that Ray starts."""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.tiny_checkpoints import WORDS

# These keep Ray on loopback, and stop it from asking the network for its address or reporting.
SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ON_CPU = ("--device", "cpu", "--precision", "fp32")
PATIENCE = 180  # seconds


def make_texts(count, words=12):
    draw = random.Random(count)
    return [" ".join(draw.choices(WORDS, k=words)) for _ in range(count)]


def write(path, row_group_size=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)


def vectors_of(table):
    return table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert out == b"", out.decode()
    return process.returncode, err.decode()


def until(condition, pause=0.05):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def processes(folder):
    """The command line of each live process that was started with this RAY_TMPDIR, by its id."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"RAY_TMPDIR={folder}\0".encode() in (entry / "environ").read_bytes():
                found[int(entry.name)] = (entry / "cmdline").read_bytes().decode(errors="replace")
    return found


def engines_under(parent):
    found = []
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        with suppress(OSError):
            for pid in children.read_text().split():
                if b"_Engine" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(int(pid))
    return found


def pieces_being_written(pid):
    found = set()
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if (path := link.readlink()).parent.name == "drafts":
                    found.add(int(path.name.partition("-")[0]))
    return found


def end_leftovers(folder):
    """Give them time to go, then kill and return those that have not."""
    deadline = time.monotonic() + 20
    while (left := processes(folder)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for pid in left:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return left
