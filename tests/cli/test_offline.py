"""`crosslane offline` as a launcher. tests/preemption has what its guests do on a GPU."""

import os
import signal
import sys
from pathlib import Path

import pytest

from crosslane.preemption.guest_setup import environment_for

NO_GRAPHS = "--xla_gpu_enable_command_buffer="


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_are_passed_untouched(start, separator):
    arguments = ["-h", "--", "--version", "", "a b", "*", "$HOME", os.fsdecode(b"\xff")]
    out, err = start("offline", *separator, "printf", "[%s]", *arguments).communicate()
    assert (out, err) == (os.fsencode("".join(f"[{each}]" for each in arguments)), b"")


def test_the_process_its_streams_and_its_status_are_the_programs(start):
    process = start("offline", "--", "sh", "-c", "cat; echo $$ >&2; exit 42")
    assert process.communicate(b"given") == (b"given", f"{process.pid}\n".encode())
    assert process.returncode == 42


@pytest.mark.parametrize("name", ["SIGPIPE", "SIGXFSZ", "SIGTERM"])
def test_signals_have_their_default_effect(start, name):
    number = getattr(signal, name)
    process = start("offline", "--", "sh", "-c", f"ulimit -c 0; kill -{int(number)} $$")
    assert process.wait() == -number


def test_a_signal_that_the_caller_ignores_stays_ignored(start):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert start("offline", "--", "sh", "-c", "kill -HUP $$", setup=nohup).wait() == 0


def test_the_program_knows_that_it_is_a_guest(start):
    program = "from crosslane.preemption.guest import is_guest; print(is_guest())"
    assert start("offline", "--", sys.executable, "-c", program).communicate() == (b"True\n", b"")


def test_no_program_is_a_usage_error(cli):
    outcome = cli("offline", "--")
    assert outcome.status == 2
    assert "PROGRAM" in outcome.err


@pytest.mark.parametrize(
    ("program", "status", "cause"),
    [
        ("no-such-program", 127, "no such program"),
        ("", 127, "no such program"),
        ("./train.py", 126, "Permission denied; if it is a script"),
        ("./marked.py", 126, "Exec format error; if it is a script"),
    ],
)
def test_a_program_that_cannot_start_is_named(cli, program, status, cause):
    for name, mode in [("train.py", 0o644), ("marked.py", 0o755)]:
        Path(name).write_text("print()\n")
        Path(name).chmod(mode)
    outcome = cli("offline", "--", program)
    assert outcome.status == status
    assert outcome.err.startswith(f"error: cannot run {program or repr('')}: {cause}")
    assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN


def test_another_tools_injection_is_kept_and_warned_of(start):
    env = os.environ | {"CUDA_INJECTION64_PATH": "/opt/tool.so"}
    process = start("offline", "--", "printenv", "CUDA_INJECTION64_PATH", env=env)
    out, err = process.communicate()
    assert (process.returncode, out) == (0, b"/opt/tool.so\n")
    assert err.startswith(b"warning: ")
    assert b"another tool has set CUDA_INJECTION64_PATH to /opt/tool.so" in err


def test_the_command_inside_itself_changes_nothing(monkeypatch, caplog):
    outer = environment_for("python")
    assert Path(outer["CUDA_INJECTION64_PATH"]).is_file()
    monkeypatch.setattr(os, "environ", outer)
    assert environment_for("python") == outer
    assert not caplog.records


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", NO_GRAPHS),
        ("--xla_dump_to=dump", f"--xla_dump_to=dump {NO_GRAPHS}"),
        (f"{NO_GRAPHS}FUSION", f"{NO_GRAPHS}FUSION"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_xla_makes_no_graphs_unless_the_user_has_chosen(monkeypatch, given, expected):
    monkeypatch.setenv("XLA_FLAGS", given)
    assert environment_for("python")["XLA_FLAGS"] == expected
