"""The timeline that Perfetto opens."""

import json
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from threading import Event

import pytest

import crosslane
from crosslane.errors import InputError, OutputError
from tests.engine.watching import BOTH, BULK, PATIENCE, QUERIES, stations, until, until_idle


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def read_tracks(path):
    """The spans of each track, by its numbers and its name."""
    names, tracks = {}, defaultdict(list)
    for event in json.loads(path.read_text()):
        if event["name"] == "thread_name":
            names[event["pid"], event["tid"]] = event["args"]["name"]
        elif event["ph"] == "X":
            key = event["pid"], event["tid"]
            tracks[*key, names[key]].append(event)
    return tracks


def spans_on(device, tracks):
    return [span for key, spans in tracks.items() if key[2] == device for span in spans]


@pytest.mark.parametrize(
    ("device", "plan"),
    [(BOTH, "cpu+gpu"), pytest.param("cuda,cpu", "gpu+cpu", marks=pytest.mark.gpu)],
)
def test_a_trace_has_every_batch_in_spans_that_do_not_overlap(deploy, spawn, path, device, plan):
    model, usage = deploy(device=device, plan=plan), crosslane.Usage()
    inputs = [BULK[:100], ["a lighthouse"], *([query] for query in QUERIES[:8])]
    with crosslane.trace(path):
        for call in [spawn(model.embed, texts, usage=usage) for texts in inputs]:
            call.result(PATIENCE)
    tracks = read_tracks(path)
    for spans in tracks.values():
        assert all(span["ts"] >= 0 and span["dur"] > 0 for span in spans)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
    for name in ("cpu", model.device):
        spans = spans_on(name, tracks)
        assert len(spans) == sum(model.status().batches.values())
        assert sum(span["args"]["tokens"] for span in spans) == usage.tokens
    assert any(span["name"] == "tokenize" for spans in tracks.values() for span in spans)
    assert not any(word in path.read_text() for word in ("lighthouse", "the cat", "the the"))


def test_a_batch_that_reports_after_a_later_one_is_still_traced(deploy, lanes, spawn, path):
    model, computed, overtaken = deploy(), Event(), Event()

    def dawdle():
        lanes.after = lambda: None
        computed.set()
        assert overtaken.wait(PATIENCE)

    until_idle(model)
    lanes.after = dawdle
    with crosslane.trace(path):
        first = spawn(model.embed, ["a"])
        try:
            assert computed.wait(PATIENCE)
            until(lambda: stations(model)[0].has_room(time.monotonic()))
            model.embed(QUERIES[:2], timeout=PATIENCE)  # through the other port
        finally:
            overtaken.set()
        first.result(PATIENCE)
    assert sorted(span["args"]["texts"] for span in spans_on("cpu", read_tracks(path))) == [1, 2]


def test_a_trace_is_whole_after_an_error_and_holds_only_its_own_block(deploy, path):
    model = deploy()
    model.embed(["a"])
    with pytest.raises(InputError), crosslane.trace(path):
        model.embed(None)
    model.embed(["a"])
    assert not read_tracks(path)


def test_a_batch_may_outlast_the_trace(deploy, lanes, spawn, path):
    model = deploy()
    with lanes.held() as reached, crosslane.trace(path):
        call = spawn(model.embed, ["a"])
        assert reached.wait(PATIENCE)
    assert len(call.result(PATIENCE)) == 1
    assert [span["name"] for spans in read_tracks(path).values() for span in spans] == ["tokenize"]


def test_one_trace_at_a_time(deploy, path):
    model = deploy()
    with crosslane.trace(path):
        with pytest.raises(InputError, match="already"), crosslane.trace(path):
            pass
        model.embed(["a"])
    assert read_tracks(path)


def test_a_faulty_path(path):
    with pytest.raises(OutputError, match="cannot write the trace"), crosslane.trace(path / "x"):
        pass
    with pytest.raises(InputError, match="path"), crosslane.trace(3):
        pass
    with crosslane.trace(path):
        pass


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_fails_the_trace_but_no_call(deploy):
    model, answers = deploy(), []
    with pytest.raises(OutputError, match="No space"), crosslane.trace("/dev/full"):
        answers.extend(model.embed([query]) for query in QUERIES[:50])
    assert len(answers) == 50
