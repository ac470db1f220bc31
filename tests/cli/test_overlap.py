"""Off the CPU, a job has several blocks in flight. The reference device stands in for a GPU."""

import json
import signal
import threading
from functools import partial
from pathlib import Path

import pytest

from crosslane.engine.deployment import Deployment
from crosslane.engine.loading import DEFAULT_MAX_QUEUE
from crosslane.errors import DeviceError
from crosslane.jobs.outputs import Outputs
from crosslane.jobs.reading.source import Origin
from crosslane.jobs.workers import Local
from tests.cli.bulk import (
    CPU,
    EAGER,
    LONG,
    SUFFIXES,
    assert_same,
    hidden,
    saved_texts,
    texts,
    write_corpus,
)

GPU = ["--device", "reference"]
PATIENCE = 60  # seconds, after which a wait is taken for a hang


class Flight:
    """Numbers the blocks as they are launched. `before[n]` is called on block n's thread."""

    def __init__(self, monkeypatch):
        self.futures, self.launched_at_write = [], []
        self.before = {}
        self._changed = threading.Condition()
        launch, write = Local.launch, Outputs.write

        def launching(worker, work):
            with self._changed:
                future = launch(worker, partial(self._run, len(self.futures), work))
                self.futures.append(future)
                self._changed.notify_all()
            return future

        def writing(*arguments):
            self.launched_at_write.append(len(self.futures))
            write(*arguments)

        monkeypatch.setattr(Local, "launch", launching)
        monkeypatch.setattr(Outputs, "write", writing)

    def await_launch(self, number):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.futures) > number, PATIENCE)

    def await_end(self, number):
        self.await_launch(number)
        self.futures[number].exception(PATIENCE)

    def _run(self, number, work):
        self.before.pop(number, lambda: None)()
        return work()


def await_event(event):
    assert event.wait(PATIENCE)


@pytest.fixture
def flight(monkeypatch, stop_after):
    return Flight(monkeypatch)


@pytest.fixture
def embed(cli, tiny, stop_after):
    return lambda *arguments: cli("embed", tiny(), *arguments)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_blocks_that_end_out_of_order_are_written_in_order(embed, flight, suffix):
    write_corpus("in/a.jsonl", 40, True)
    write_corpus("in/b.jsonl", 100, True, seed=1)
    job = ["in", "--long-text", "refuse", *([] if suffix == ".npy" else ["--id-column", "id"])]
    flight.before[0] = lambda: flight.await_end(2)
    assert embed(*job, *GPU, "-o", f"out{suffix}", "--rejects", "out.bad").status == 0
    ahead = [launched - written for written, launched in enumerate(flight.launched_at_write)]
    assert max(ahead) <= 4 < len(ahead)
    assert embed(*job, *CPU, "-o", f"whole{suffix}", "--rejects", "whole.bad").status == 0
    assert_same(f"out{suffix}", f"whole{suffix}")
    assert Path("out.bad").read_text() == Path("whole.bad").read_text() != ""


def test_blocks_are_computed_while_one_is_written(embed, flight, monkeypatch):
    write_corpus("in.jsonl", 100)
    is_writing, write = threading.Event(), Outputs.write

    def writing(*arguments):
        is_writing.set()
        flight.await_end(2)
        write(*arguments)

    flight.before = {0: lambda: flight.await_launch(2), 2: lambda: await_event(is_writing)}
    monkeypatch.setattr(Outputs, "write", writing)
    assert embed("in.jsonl", *GPU).column("row") == [*range(100)]


def test_the_cpu_gets_one_block_at_a_time(embed, flight):
    write_corpus("in.jsonl", 50)
    assert embed("in.jsonl", *CPU).column("row") == [*range(50)]
    assert flight.futures == []


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({40: "{"}, "line 41: it is not valid JSON"),
        ({20: json.dumps(LONG), 40: "{"}, "line 21: the text has more"),
    ],
)
def test_a_job_stops_at_its_first_bad_row_with_the_same_work_saved(
    embed, flight, monkeypatch, faults, message
):
    lines = [faults.get(row, json.dumps(text)) for row, text in enumerate(texts(60))]
    Path("in.jsonl").write_text("\n".join(lines))
    is_read, reject = threading.Event(), Origin.reject
    monkeypatch.setattr(Origin, "reject", lambda *given: is_read.set() or reject(*given))
    flight.before[0] = lambda: await_event(is_read)
    for output, device in ("out.npy", GPU), ("whole.npy", CPU):
        assert message in embed("in.jsonl", "--long-text", "refuse", "-o", output, *device).err
    assert saved_texts("out.npy") == saved_texts("whole.npy") > 0


def test_nothing_is_written_after_a_block_that_failed(embed, flight):
    def fail():
        flight.await_end(2)
        raise DeviceError("the GPU is gone")

    write_corpus("in.jsonl", 100)
    flight.before[1] = fail
    assert "error: the GPU is gone" in embed("in.jsonl", "-o", "out.npy", *GPU).err
    assert len(flight.launched_at_write) == 1
    assert "Resumed after" in embed("in.jsonl", "-o", "out.npy", *GPU).err
    embed("in.jsonl", "-o", "whole.npy", *CPU)
    assert_same("out.npy", "whole.npy")


def test_a_signal_drops_the_blocks_in_flight_and_keeps_the_rest(
    embed, flight, stop_after, monkeypatch
):
    is_closed, close = threading.Event(), Deployment.close

    def closing(deployment):
        close(deployment)
        is_closed.set()

    monkeypatch.setattr(Deployment, "close", closing)
    write_corpus("in.jsonl", 150)
    flight.before = {1: lambda: flight.await_launch(2), 2: lambda: await_event(is_closed)}
    stop_after(2)
    assert embed("in.jsonl", "-o", "out.npy", *GPU).status == 128 + signal.SIGTERM
    assert "the model is closed" in str(flight.futures[2].exception(0))
    assert "Resumed after" in embed("in.jsonl", "-o", "out.npy", *GPU).err
    embed("in.jsonl", "-o", "whole.npy", *CPU)
    assert_same("out.npy", "whole.npy")
    assert hidden() == []


def test_a_job_is_not_refused_for_its_own_queued_blocks(embed, monkeypatch):
    monkeypatch.setattr(Deployment, "queued_tokens", lambda _: 4 * DEFAULT_MAX_QUEUE)
    assert embed("--text", "cat", *GPU).column("row") == [0]


@pytest.mark.parametrize("bad", [None, 72])
def test_a_pipe_that_stalls_holds_back_no_full_block(start, tiny, bad):
    lines = [(LONG if row == bad else "cat").ljust(1023) + "\n" for row in range(80)]  # 4 a block
    process = start("embed", tiny(), "--long-text", "refuse", "--dimensions", 2, *GPU, setup=EAGER)
    watchdog = threading.Timer(PATIENCE, process.kill)
    watchdog.start()
    process.stdin.write("".join(lines).encode())
    process.stdin.flush()
    try:
        rows = [json.loads(process.stdout.readline())["row"] for _ in range(bad or 80)]
        assert rows == [*range(bad or 80)]
        if bad is None:
            process.stdin.close()
        assert process.wait() == (1 if bad else 0)
    finally:
        watchdog.cancel()
    assert process.stdout.read() == b""
    assert (b"line 73: the text has more" in process.stderr.read()) == bool(bad)
