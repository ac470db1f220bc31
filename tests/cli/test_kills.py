"""Kills, full disks and failing writes lose and repeat nothing."""

import errno
import os
import signal
import subprocess
from itertools import count
from pathlib import Path

import pytest

from crosslane.jobs.writing import destination
from tests.cli.bulk import (
    CPU,
    EAGER,
    SUFFIXES,
    assert_same,
    hidden,
    read_rows,
    saved_texts,
    write_corpus,
)

# Forking spares each victim the imports. It dies at a seeded count of calls into its work, with
# the saver's thread wherever that has got to.
TWENTY_KILLS = """
import itertools, os, random, signal, sys
import pyarrow.parquet, crosslane.cli.commands
from crosslane.jobs.outputs import Outputs

def doom(calls):
    begin, note, ticks = Outputs.begin, journal.Journal.note, itertools.count()
    def tick(*_):
        if next(ticks) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
    Outputs.begin = lambda *arguments: (begin(*arguments), sys.setprofile(tick))[0]
    journal.Journal.note = lambda self, *rest: (self._await_save(), note(self, *rest))

for calls in random.Random(sys.argv[-1]).sample(range(12_000), 20):
    if not (child := os.fork()):
        doom(calls)
        break
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert open(sys.argv[-1]).read() == "old"
"""


def command(model, output, source="in.jsonl"):
    ids = [] if output.endswith(".npy") else ["--id-column", "id"]
    rejects = ["--long-text", "refuse", "--rejects", f"{output}.bad"]
    return ["embed", model, source, *CPU, *ids, *rejects, "-o", output]


def assert_as_uninterrupted(output):
    whole = "whole" + Path(output).suffix
    assert_same(output, whole)
    assert Path(f"{output}.bad").read_text() == Path(f"{whole}.bad").read_text() != ""
    assert hidden(Path(output).parent) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_twenty_kills(cli, start, tiny, suffix):
    bad = write_corpus("in/a.jsonl", 200, True) + [
        200 + row for row in write_corpus("in/b.jsonl", 1800, True, seed=1)
    ]
    assert cli(*command(tiny(), f"whole{suffix}", "in")).status == 0
    output = f"out{suffix}"
    Path(output).write_text("old")
    process = start(*command(tiny(), output, "in"), setup=EAGER + TWENTY_KILLS)
    _, err = process.communicate()
    assert process.returncode == 0, err.decode()
    assert b"Resumed after" in err
    assert_as_uninterrupted(output)
    assert [reject["row"] for reject in read_rows(f"{output}.bad")] == bad


@pytest.fixture
def small_disk(tmp_path):
    """Gives a function that makes it larger, or None where mounting is not allowed."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk(cli, start, tiny, small_disk, stop_after, suffix):
    write_corpus("in.jsonl", 1500, True)
    assert cli(*command(tiny(), f"whole{suffix}")).status == 0
    output = f"disk/out{suffix}"
    setup = EAGER + "note = journal.Journal.note\n"
    setup += "journal.Journal.note = lambda self, *rest: (self._await_save(), note(self, *rest))\n"
    if not small_disk:
        setup += "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    process = start(*command(tiny(), output), setup=setup)
    warning, error = process.communicate()[1].decode().splitlines()
    assert process.returncode == 1
    assert f"{saved_texts(output)} texts saved" in warning
    assert error.startswith(f"error: cannot write {output}: {'No space' if small_disk else 'File'}")
    assert not Path(output).exists()

    if small_disk:  # too small for two copies
        small_disk(int(1.9 * Path(f"whole{suffix}").stat().st_size))
    assert "Resumed after" in cli(*command(tiny(), output)).err
    assert_as_uninterrupted(output)


class Faults:
    """Fails the `at`th write, sync or rename. A write is torn."""

    def __init__(self, monkeypatch):
        self.at, self.steps = None, []
        open_in_place, fsync, replace = destination.open_in_place, os.fsync, Path.replace

        def opening(path):
            faults = self

            class Opened:
                def __enter__(self):
                    self.held = open_in_place(path)
                    self.file = self.held.__enter__()
                    return self

                def __exit__(self, *details):
                    return self.held.__exit__(*details)

                def __getattr__(self, name):
                    return getattr(self.file, name)

                def write(self, data):
                    data = bytes(data)
                    self.file.write(data[: len(data) // 2])
                    if faults.steps[-1:] != [f"write {path.name}"]:  # one of each run of them
                        faults.step(f"write {path.name}")
                    self.file.write(data[len(data) // 2 :])
                    return len(data)

            return Opened()

        def syncing(descriptor):
            self.step(f"sync {Path(f'/proc/self/fd/{descriptor}').readlink().name}")
            fsync(descriptor)

        def renaming(path, target):
            self.step(f"rename {path.name}")
            return replace(path, target)

        monkeypatch.setattr(destination, "open_in_place", opening)
        monkeypatch.setattr(os, "fsync", syncing)
        monkeypatch.setattr(Path, "replace", renaming)

    def step(self, name):
        self.steps.append(name)
        if len(self.steps) == self.at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_at_each_step(cli, tiny, stop_after, monkeypatch, suffix):
    write_corpus("in.jsonl", 24, True)
    assert cli(*command(tiny(), f"whole{suffix}")).status == 0
    faults, output, resumed = Faults(monkeypatch), f"out{suffix}", 0
    for at in count(1):
        Path(output).write_text("old")
        faults.at, faults.steps = at, []
        outcome = cli(*command(tiny(), output))
        if len(faults.steps) < at:
            break
        if outcome.status:  # a folder's sync may fail harmlessly
            assert "error: cannot write" in outcome.err
            assert Path(output).read_text() == "old"
            faults.at = None
            resumed += "Resumed" in cli(*command(tiny(), output)).err
        assert_as_uninterrupted(output)
    assert resumed > 5


def test_data_is_synced_before_the_state_that_counts_it(cli, tiny, stop_after, monkeypatch):
    write_corpus("in.jsonl", 10, True)
    assert cli(*command(tiny(), "whole.parquet")).status == 0
    steps = Faults(monkeypatch).steps
    assert cli(*command(tiny(), "out.parquet")).status == 0
    saved = steps.index("rename state.new")
    before = {f"sync {name}" for name in ["output", "rejects", "footers", "state.new"]}
    assert before | {"rename inputs.new"} <= set(steps[:saved])
    assert steps[saved + 1 : saved + 4] == [
        "sync .out.parquet.resume",
        "write output",
        "sync output",
    ]
    assert steps.index("rename output") > saved + 3


def test_a_second_command_is_refused_and_the_first_goes_on(cli, start, tiny):
    first = start("embed", tiny(), "-o", "out.npy", *CPU)
    first.stdin.write((b"cat " * 250 + b"\n") * 400)  # more than the pipe and the look-ahead hold
    first.stdin.flush()
    Path("link.npy").symlink_to("out.npy")
    for name in ["out.npy", "link.npy"]:
        refusal = cli("embed", tiny(), "--text", "a", "-o", name, "--restart", *CPU).refusal
        assert "another crosslane command is writing it" in refusal
    first.communicate()
    assert len(read_rows("out.npy")) == 400


def test_ctrl_c_keeps_the_work(cli, start, tiny):
    write_corpus("in.jsonl", 200, True)
    assert cli(*command(tiny(), "whole.jsonl")).status == 0
    setup = EAGER + (
        "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); note = journal.Journal.note\n"
        "journal.Journal.note = lambda *given: (note(*given), signal.raise_signal(signal.SIGINT))"
    )
    process = start(*command(tiny(), "out.jsonl"), setup=setup)
    assert b"run the command again" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGINT
    assert "Resumed after" in cli(*command(tiny(), "out.jsonl")).err
    assert_as_uninterrupted("out.jsonl")
