"""What needs a process of its own: pipes, signals, limits and a terminal."""

import io
import json
import os
import pty
import signal
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CPU = ["--device", "cpu", "--threads", "1"]
LINES = b"the cat sat on the mat\n" * 500


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "id;text\r\n007;cat\r\n".encode("utf-16"),
        b'{"id": "007", "text": "cat"}',
        parquet(id=["007"], text=["cat"]),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_any_format_can_be_piped_in(start, tiny, content):
    out, err = start("embed", tiny(), "--id-column", "id", *CPU).communicate(content)
    assert json.loads(out)["id"] == "007", err


@pytest.mark.parametrize("suffix", [".npy", ".jsonl", ".parquet"])
def test_running_out_of_room_leaves_the_old_output(start, tiny, tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    output.write_text("old")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    process = start("embed", tiny(), "-", "-o", output.name, *CPU, setup=limit)
    _, err = process.communicate(LINES)
    assert process.returncode == 1
    assert err.startswith(f"error: cannot write {output.name}: File too large".encode())
    assert err.count(b"\n") == 1
    assert output.read_text() == "old"
    assert list(tmp_path.iterdir()) == [output]


def test_a_full_disk_behind_standard_output_is_reported(start, tiny):
    with Path("/dev/full").open("wb") as full:
        process = start("embed", tiny(), "--text", "cat", *CPU, stdout=full)
    _, err = process.communicate()
    assert process.returncode == 1
    assert err.startswith(b"error: cannot write standard output: No space left")
    assert err.count(b"\n") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_output(start, tiny, tmp_path, number):
    output = tmp_path / "out.parquet"
    output.write_text("old")
    heed = f"import signal; signal.signal({number.value}, signal.SIG_DFL)"
    process = start("embed", tiny(), "-o", output, *CPU, setup=heed)
    # This is more than the pipe and the look-ahead hold, so the job is under way when it returns.
    process.stdin.write((b"cat " * 250 + b"\n") * 400)
    process.stdin.flush()
    assert len(list(tmp_path.iterdir())) == 2
    process.send_signal(number)
    assert process.wait() == 128 + number
    assert process.stderr.read() == b""
    assert output.read_text() == "old"
    assert list(tmp_path.iterdir()) == [output]


def test_a_reader_that_leaves_ends_the_job_quietly(start, tiny, tmp_path):
    (tmp_path / "a.txt").write_bytes(LINES)
    process = start("embed", tiny(), "a.txt", *CPU)
    assert json.loads(process.stdout.readline())["row"] == 0
    process.stdout.close()
    assert process.wait() == 128 + signal.SIGPIPE
    assert process.stderr.read() == b""


def test_appending_to_the_input_is_refused(start, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('"cat"\n')
    with path.open("rb") as stdin, path.open("ab") as stdout:
        process = start("embed", "./no-model", stdin=stdin, stdout=stdout)
    assert b"standard output: it is the input" in process.communicate()[1]


def on_a_terminal(start, *arguments, stream):
    ours, theirs = pty.openpty()
    process = start(*arguments, env=os.environ | {"TERM": "xterm"}, **{stream: theirs})
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal says that the other end has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return shown, *process.communicate()


def test_a_terminal_gets_a_progress_bar_and_results_stay_apart(start, tiny, tmp_path):
    (tmp_path / "a.txt").write_text("cat\ndog\n")
    shown, out, _ = on_a_terminal(start, "embed", tiny(), "a.txt", *CPU, stream="stderr")
    assert b"100%" in shown
    assert [json.loads(line)["row"] for line in out.splitlines()] == [0, 1]


def test_a_terminal_sees_how_far_a_plan_has_got(start, tiny):
    command = ["plan", tiny(), "--sizes", "8,20", "--json", *CPU]
    shown, out, _ = on_a_terminal(start, *command, stream="stderr")
    assert b"Timing 20 tokens" in shown
    assert len(json.loads(out)["rows"]) == 2


def test_a_trace_that_runs_out_of_room_does_not_cost_the_results(start, tiny, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    arguments = ["--text", "cat", "-o", "out.npy", "--trace", "t.json", *CPU]
    _, err = start("embed", tiny(), *arguments, setup=limit).communicate()
    assert err.startswith(b"error: cannot write the trace t.json: File too large")
    assert [path.name for path in tmp_path.iterdir()] == ["out.npy"]


@pytest.mark.parametrize(
    ("stream", "role"), [("stdin", "the input"), ("stdout", "standard output")]
)
def test_a_trace_does_not_replace_a_redirected_stream(start, tmp_path, stream, role):
    path = tmp_path / "a.txt"
    path.write_text("cat\n")
    with path.open("r+b") as file:
        process = start("embed", "./no-model", "--trace", "a.txt", **{stream: file})
    assert f"a.txt: it is {role}".encode() in process.communicate()[1]
    assert path.read_text() == "cat\n"


def test_it_does_not_wait_for_a_keyboard_unasked(start):
    _, _, err = on_a_terminal(start, "embed", "./no-model", stream="stdin")
    assert b"there is no input" in err


def test_a_plain_job_imports_nothing_slow(start, tiny):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    _, err = start("embed", tiny(), "-o", "out.npy", *CPU, setup=report).communicate(b"cat\n")
    modules = set(err.decode().split())
    assert "crosslane.jobs.runner" in modules
    assert not modules & {"pyarrow", "rich.progress", "torch", "matplotlib"}
