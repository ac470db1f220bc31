import json
import os
from contextlib import contextmanager
from threading import Event

import pytest

from benchmarks import BenchmarkError
from benchmarks.results import Figure
from benchmarks.serving import asker, usage
from benchmarks.serving.batch import client, corpus, summary
from benchmarks.serving.batch.peer import Embedded
from benchmarks.serving.samples import Timed
from tests.benchmarks.test_serving import checkpoint, outcomes  # noqa: F401


@pytest.fixture
def given(tmp_path):
    return corpus.write(tmp_path / "input.jsonl", ["one", "two", "three"])


def result(index, embedding=None):
    item = {"embedding": embedding or [index, 0.5]}
    body = {"data": [item], "usage": {"prompt_tokens": 5}}
    return json.dumps({"custom_id": f"text-{index:06}", "response": {"body": body}}).encode()


def test_the_input_has_distinct_texts_and_its_full_size(checkpoint, tmp_path):  # noqa: F811
    texts = corpus.compose(checkpoint.tokenizer(), 500)
    written = corpus.write(tmp_path / "input.jsonl", texts)
    lines = [json.loads(line) for line in written.path.read_bytes().splitlines()]
    assert [line["body"] for line in lines] == [{"model": "any", "input": text} for text in texts]
    assert len({line["custom_id"] for line in lines}) == len({text[:1000] for text in texts}) == 500
    assert 2_000_000 <= written.size < 2_040_000


def test_an_audit_gives_each_checked_text_its_own_vector(given):
    vectors = corpus.audit(given, map(result, (2, 0, 1)), 15, 2)
    assert {text: row[0] for text, row in vectors.items()} == {"one": 0, "two": 1, "three": 2}


@pytest.mark.parametrize(
    ("last", "tokens", "message"),
    [
        ([], 10, "1 ids did not come back, such as text-000002"),
        ([result(2), result(2)], 20, "text-000002 came back twice"),
        ([result(7)], 15, "text-000007 .* never sent"),
        ([result(2, [1.0])], 15, "not a list of 2 numbers"),
        ([result(2, "AAAAAAAAAAA=")], 15, "not a list of 2 numbers"),
        ([result(2)], 16, "counted 15 tokens, and Model.embed 16"),
    ],
)
def test_an_audit_finds_what_is_lost_repeated_or_cut(given, last, tokens, message):
    with pytest.raises(BenchmarkError, match=message):
        corpus.audit(given, [result(0), result(1), *last], tokens, 2)


def test_a_batch_that_cannot_succeed_is_not_waited_for():
    assert client.is_complete({"status": "completed", "errors": None})
    assert not client.is_complete({"status": "in_progress", "errors": None})
    with pytest.raises(BenchmarkError, match="expired"):
        client.is_complete({"status": "expired", "errors": None})
    with pytest.raises(BenchmarkError, match="no room"):
        client.is_complete({"status": "in_progress", "errors": {"data": [{"message": "no room"}]}})


@pytest.mark.parametrize(
    ("runs", "problem", "expected"),
    [([12, 12.9], None, "met"), ([12, 13.1], None, "missed"), ([10], "wrong", "not measured")],
)
def test_every_run_counts_against_the_peers_rate(given, runs, problem, expected):
    peer = Embedded(given, 10, 1000, 2, {})
    rows = {
        summary.PEER: summary.rate(peer, [peer.seconds], Figure()),
        summary.BESIDE: summary.rate(peer, runs, Figure(problem=problem)),
    }
    assert outcomes(*summary.rates("base", rows)) == [expected]


@pytest.mark.parametrize("phase", summary.PHASES)
@pytest.mark.parametrize(("growth", "expected"), [(90e6, "met"), (110e6, "missed")])
def test_memory_is_held_in_every_phase_of_the_large_batch(given, phase, growth, expected):
    flat = dict.fromkeys(summary.PHASES, 1e9)
    rows = [(given, flat), (given._replace(lines=30), flat | {phase: 1e9 + growth})]
    assert outcomes(*summary.memory("base", 1e9, rows)) == [expected]


def test_a_peak_that_has_passed_is_kept(monkeypatch):
    sizes, passed = [1, 9, 2], Event()

    def rss(pid):
        if not sizes:
            passed.set()
        return sizes.pop(0) if sizes else 1

    monkeypatch.setattr(usage, "_family", lambda pid: {pid: None})
    monkeypatch.setattr(usage, "_rss", rss)
    with usage.peak_rss(os.getpid()) as peak:
        assert passed.wait(60)
    assert peak == [9]


def test_only_queries_that_were_due_in_the_window_count(tmp_path, monkeypatch):
    schedule, sent = [0, 0.01, 0.02, 0.03, 1000], []  # the last is never reached

    @contextmanager
    def asking(address, requests):
        yield lambda index: sent.append(index) or f"reply {index}"

    def drive(call, times, meanwhile, sleep, threads):
        """With a clock that starts at 0, and no waiting but for the notice."""
        load = real(call, times[:-1], threads=1)
        meanwhile()
        sleep(times[-1])
        answers = [*load.answers, call(len(times) - 1)]
        return asker.Load(load.lateness, load.latency, answers, 0)

    real = asker.drive
    monkeypatch.setattr(asker, "drive", drive)
    monkeypatch.setattr(asker, "_asking", asking)
    monkeypatch.setattr(asker, "_read", lambda _, __, replies: Timed(replies))
    asker.announce(notice := tmp_path / "window", (0.005, 0.025))
    timed = asker.Asker().during(None, ["a"] * 5, schedule, notice)
    assert (timed.latency, sent) == (["reply 1", "reply 2"], [0, 1, 2, 3])
