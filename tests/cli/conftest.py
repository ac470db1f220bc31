import json
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

from crosslane.cli import main
from crosslane.jobs import blocks
from crosslane.jobs.resuming import journal


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def column(self, name):
        return [row[name] for row in self.rows]

    @property
    def refusal(self):
        """The message of a clean failure: one line, and nothing else."""
        assert (self.status, self.out) == (1, "")
        assert self.err.startswith("error: ")
        assert self.err.count("\n") == 1, self.err
        return self.err


@pytest.fixture(scope="session")
def _profiles(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _calibrating_apart(_profiles, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(_profiles))


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def start(tmp_path):
    """Starts the command as a process, in an empty folder, with pipes unless told otherwise."""
    processes = []

    def start(*arguments, setup="", **options):
        program = f"{setup}\nfrom crosslane.cli import main\nmain()"
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-c", program, *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, **pipes | options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def stop_after(monkeypatch):
    """Jobs in this process get blocks of about 15 texts, and finish a save after each.

    `stop_after(n)` makes the next one get a SIGTERM after n blocks.
    """
    note, left = journal.Journal.note, [0]

    def note_and_wait(self, *arguments):
        note(self, *arguments)
        self._await_save()
        left[0] -= 1
        if left[0] == 0:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(journal.Journal, "note", note_and_wait)
    monkeypatch.setattr(journal, "SAVE_SECONDS", 0)
    monkeypatch.setattr(blocks, "_HEAVIEST", blocks._LIGHTEST)
    return lambda count: left.__setitem__(0, count)
