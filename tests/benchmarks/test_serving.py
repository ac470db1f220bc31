import os
import socket
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from benchmarks import BenchmarkError
from benchmarks.models import Checkpoint, toy
from benchmarks.options import parse
from benchmarks.processes import Launcher
from benchmarks.prose import Prose
from benchmarks.report import Report
from benchmarks.results import Figure
from benchmarks.serving import loader, soak, tail
from benchmarks.serving.flood import ANSWERED, REFUSED, UNANSWERED, Fate, Flood, outcome
from benchmarks.serving.samples import Timed
from benchmarks.serving.series import Series, lengthened
from benchmarks.serving.usage import Usage, usage
from benchmarks.serving.wire import PING, Connection, Reply, embeddings

REQUEST = embeddings(["an egg"], 16)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("serving"), string.ascii_lowercase
    pieces = [*letters, *(a + b for a in letters for b in letters)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *pieces, *(f"##{piece}" for piece in pieces)]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return toy(folder, Checkpoint(folder, "", folder))


def reply(status, *headers):
    return Reply("\r\n".join([f"HTTP/1.1 {status} Any", *headers]).encode(), b"")


def outcomes(figures, targets, _table):
    return [target.judge(figures).outcome for target in targets]


@contextmanager
def answering(data):
    """A connection to a server that sends `data` and hangs up."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:

        def answer():
            with listener.accept()[0] as peer:
                peer.recv(len(PING))
                peer.sendall(data)

        with closing(Connection(listener.getsockname())) as connection:
            pool.submit(answer)
            yield connection


def test_the_soak_runs_only_when_it_is_asked_for():
    assert "serving-tail" in parse([]).suites
    assert "serving-soak" not in parse([]).suites
    assert "serving-soak" in parse(["serving"]).suites


def test_an_exchange_reads_the_whole_reply_or_fails():
    body = os.urandom(2**20)
    whole = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with answering(whole) as connection:
        assert connection.exchange(PING).body == body
    for cut in (whole[:-1], whole[:20]):
        with answering(cut) as connection, pytest.raises(BenchmarkError, match="closed"):
            connection.exchange(PING)


def test_bulk_work_that_was_served_online_does_not_count():
    with pytest.raises(BenchmarkError, match="online, not offline"):
        reply(200, "x-compute-tokens: 16", "x-priority: online").require(REQUEST, "offline")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (reply(200, "x-compute-tokens: 16", "x-priority: online"), ANSWERED),
        (reply(200, "x-compute-tokens: 15"), "the server counted 15 tokens, not 16"),
        (reply(429, "Retry-After: 1"), REFUSED),
        (reply(429), "429 with no Retry-After"),
        (reply(503, "Retry-After: 1"), "the server answered 503: "),
    ],
)
def test_only_a_full_answer_or_a_proper_refusal_passes(given, expected):
    assert outcome(REQUEST, given) == expected


def test_bulk_texts_are_distinct_and_not_cut(checkpoint):
    pools = loader.write(Prose(checkpoint.tokenizer(), "any"), loader.Shape(256, 512, 2))
    texts = [text for pool in pools for request in pool for text in request.texts]
    assert len({*texts}) == len(texts) == 1024
    (tokenizer := checkpoint.tokenizer()).no_truncation()
    assert {len(tokenizer.encode(text)) for text in texts[::64]} == {512}
    assert "512" in (lengthened(checkpoint).folder / "sentence_bert_config.json").read_text()
    assert "512" not in (checkpoint.folder / "sentence_bert_config.json").read_text()


def test_a_request_with_no_reply_is_a_failure(checkpoint, monkeypatch):
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        (flood := Flood()).open(checkpoint, deaf.getsockname())
        fates = flood.offer(10**5, 0.1, float("inf"), 0.05)
        flood.close()
    assert {fate.outcome for fate in fates} == {UNANSWERED}
    answered = Fate(1, 16, 0, 0, 1, ANSWERED)
    for given, expected in (([answered], "met"), ([answered, *fates], "not measured")):
        summary = soak.summarize_requests("small", given, memory(lambda _: 1), 1, Figure())
        assert outcomes(*summary) == [expected]


def test_a_soak_that_did_not_overload_the_server_does_not_count():
    fates = [Fate(64, 200, 0, 0, 1, ANSWERED)]
    summary = soak.summarize_requests("small", fates, memory(lambda _: 1), 1, Figure())
    assert outcomes(*summary) == ["not measured"]


def memory(helpers_rss):
    return [Usage(at, 1, 0, 0, 0, 100, helpers_rss(at)) for at in range(100)]


@pytest.mark.parametrize(
    ("helpers_rss", "first_refusal", "expected"),
    [
        (lambda at: min(at, 30), 30, "met"),
        (lambda at: at / 4, 30, "missed"),
        (lambda _: 1, 70, "not measured"),
        (lambda _: 1, None, "not measured"),
    ],
)
def test_memory_must_be_flat_once_the_queue_is_full(helpers_rss, first_refusal, expected):
    fates = [Fate(64, 1, 0, 0, first_refusal, REFUSED)] if first_refusal else []
    assert outcomes(*soak.summarize_memory("small", fates, memory(helpers_rss))) == [expected]


def test_a_helper_in_its_own_process_group_is_counted():
    program = "held = b'x' * 2**26; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    before = usage(os.getpid())
    with subprocess.Popen([sys.executable, "-c", program], process_group=0, **pipes) as helper:
        helper.stdout.readline()
        after = usage(os.getpid())
        helper.communicate(b"\n")
    assert after.helpers_rss - before.helpers_rss > 2**26
    with pytest.raises(BenchmarkError, match="ended"):
        usage(helper.pid)


def test_each_loaded_tail_is_held_to_the_idle_one():
    def row(ms, problem=None):
        return tail.Row(
            rounds=[Timed([1e-4] * 90 + [ms / 1e3] * 10)], check=Figure(problem=problem)
        )

    rows = {tail.IDLE: row(2), "near": row(2.9), "far": row(3.1), "wrong": row(2, "wrong vectors")}
    assert outcomes(*tail.summarize("base", rows)) == ["met", "missed", "not measured"]


def test_a_suite_that_kills_the_server_does_not_lose_the_next(checkpoint, tmp_path, monkeypatch):
    def kill(site):
        site.server.process.end()
        raise BenchmarkError("it died")

    monkeypatch.setattr(tail, "measure", kill)
    arguments = ["--accelerator", "reference", "--seconds", "0.02", "--rounds", "1"]
    flags = "--device cpu --helpers 1"  # with no router to calibrate
    options = parse([*arguments, "--cache", str(tmp_path), "--server-flags", flags])
    report = Report({"gpu": "none"}, None)
    series = Series(options, Launcher(tmp_path, 60, {}), report, has_gpu=False)
    series.run(["serving-tail", "serving-bulk"], {"small": checkpoint})
    failed, *measured = report.figures.values()
    assert failed.problem == "it died"
    assert [(each.problem, each.cosine > 0.999) for each in measured] == [(None, True)] * 2
