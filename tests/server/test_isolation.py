"""Priorities, queues, and clients that stall or leave."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event, Semaphore

import numpy as np
import pytest

from crosslane.engine.packing import Packer
from crosslane.server import service as service_module
from crosslane.server.clerks import Clerks
from crosslane.server.connections import Sweeper
from crosslane.server.job import Ending
from crosslane.server.triage import Desk
from tests.engine.watching import BULK, PATIENCE, assert_close, until
from tests.helpers.errands import whoami
from tests.server.inside import serving_inside

SMALL, LARGE, HUGE = ["the cat"], BULK[:150], [" " * 4000 + text for text in BULK[:150]]


@pytest.fixture
def start(folders):
    with ExitStack() as servers:
        yield lambda **limits: servers.enter_context(serving_inside(folders, **limits))


@pytest.fixture(scope="module")
def shared_inside(folders):
    with serving_inside(folders) as server:
        yield server


@pytest.fixture
def later():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@contextmanager
def holding_bulk(lanes):
    """No batch of several texts runs until the block ends."""
    released = Event()
    lanes.before = lambda _, batch: batch.sequence_count > 1 and released.wait(PATIENCE)
    try:
        yield
    finally:
        released.set()


@pytest.mark.parametrize(
    ("prefix", "texts", "fields", "embedding", "reranking"),
    [
        ("", SMALL, {}, "online", "online"),
        ("", LARGE, {}, "offline", "online"),
        ("", HUGE, {}, "offline", "offline"),
        ("/offline", SMALL, {}, "offline", "offline"),
        ("", SMALL, {"priority": 1}, "offline", "offline"),
        ("", SMALL, {"service_tier": "flex"}, "offline", "offline"),
        ("", SMALL, {"service_tier": "auto"}, "online", "online"),
        ("", SMALL, {"service_tier": "flex", "priority": 0}, "online", "online"),
        ("/offline", HUGE, {"priority": 0}, "online", "online"),
    ],
)
def test_priority(server, prefix, texts, fields, embedding, reranking):
    replies = (
        server.post(f"{prefix}/v1/embeddings", input=texts, **fields),
        server.post(f"{prefix}/v2/rerank", query="cat", documents=texts, **fields),
    )
    assert [reply.headers["x-priority"] for reply in replies] == [embedding, reranking]


@pytest.mark.parametrize("prefix", ["/offline/models/embedder", "/models/embedder/offline"])
def test_the_prefixes_combine(server, prefix):
    assert server.post(f"{prefix}/embed", inputs="cat").headers["x-priority"] == "offline"
    assert server.post(prefix, inputs="cat").headers["x-priority"] == "offline"
    assert server.http.get(f"{prefix}/info").json()["served_model_name"] == "embedder"


def test_each_priority_has_its_own_lane_and_they_agree(start):
    server = start()
    deployment = server.service.loaded.fleet.models["embedder"].deployment
    vectors = []
    for priority, plan in enumerate(["cpu", "cpu offline"]):
        before = deployment.status().batches
        vectors.append(server.post("/embed", inputs=BULK, priority=priority).json())
        after = deployment.status().batches
        assert [name for name in after if after[name] != before[name]] == [plan]
    assert_close(*vectors)


@pytest.mark.parametrize("limit", [{"queue": 100}, {"requests": 1}])
def test_a_full_offline_queue_refuses_bulk_work_and_no_query(start, lanes, later, limit):
    server = start(**limit)
    with holding_bulk(lanes):
        first = later(server.post, "/embed", inputs=LARGE)
        server.until_running(1)
        for path, inputs in (("/embed", LARGE), ("/offline/embed", SMALL)):
            refused = server.post(path, inputs=inputs)
            assert (refused.status_code, refused.json()["error_type"]) == (429, "Overloaded")
            assert refused.headers["retry-after"] == "1"
        assert server.post("/embed", inputs="cat").status_code == 200
        similar = {"source_sentence": "cat", "sentences": [" " * 20_000 + "cat"]}
        long = "cat " * 100_000
        assert server.post("/embed", inputs=long, priority=0).status_code == 200
        assert server.post("/embed", priority=0, inputs=long).status_code == 200
        asked = later(server.post, "/", inputs=similar)
        until(lambda: asked.done() or server.stages() == ["running"] * 2)
    assert len(first.result().json()) == len(LARGE)
    assert asked.result().status_code == 200
    assert server.post("/offline/embed", inputs="cat").status_code == 200


def test_a_full_queue_of_large_online_requests_refuses_nothing_else(start, lanes, later):
    server = start(queue=100)
    with holding_bulk(lanes):
        first = later(server.post, "/embed", inputs=BULK[:50])
        server.until_running(1)
        refused = server.post("/v1/embeddings", input=BULK[:50])
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "overloaded")
        assert server.post("/offline/embed", inputs="cat").status_code == 200
        others = [
            later(server.post, "/predict", inputs=[[text] for text in BULK[:50]]),
            later(server.post, "/embed", inputs="cat"),
        ]
        until(lambda: len(server.ended) + server.stages().count("running") == 5)
    assert {each.result().status_code for each in (first, *others)} == {200}


def test_short_queries_have_a_limit_too(start, lanes, later):
    server = start(queue=4)
    with holding_bulk(lanes):
        held = [later(server.post, "/embed", inputs=BULK[:50])]
        server.until_running(1)
        held.append(later(server.post, "/embed", inputs=["cat", "dog"]))
        server.until_running(2)
        assert server.post("/embed", inputs="cat").status_code == 429
    assert {each.result().status_code for each in held} == {200}


MEDIUM, PAD = BULK[:50], "x" * 5000


@pytest.mark.parametrize(
    ("path", "body", "desks"),
    [
        ("/embed", {"inputs": SMALL}, []),
        ("/embed", {"inputs": BULK[:5]}, []),
        ("/offline/embed", {"inputs": BULK[:5]}, ["OFFLINE"]),
        ("/tokenize", {"inputs": BULK[:5]}, ["SHORT"]),
        ("/embed", {"inputs": [[7]] * 100}, ["SHORT", "SHORT"]),
        ("/embed", {"inputs": MEDIUM}, ["SHORT"]),
        ("/embed", {"inputs": MEDIUM, "service_tier": "flex"}, ["OFFLINE"]),
        ("/embed_all", {"inputs": MEDIUM}, ["SHORT", "LONG"]),
        ("/rerank", {"query": "a", "texts": ["b"] * 200}, ["LONG"]),
        ("/rerank", {"priority": 1, "query": "a", "texts": LARGE}, ["OFFLINE"]),
        ("/", {"inputs": {"source_sentence": "a", "sentences": LARGE}}, ["LONG", "SHORT"]),
        # Where a glance does not find the field.
        ("/embed", {"a": PAD, "priority": 1, "inputs": SMALL, "b": PAD}, ["SHORT", "OFFLINE"]),
        ("/embed", {"a": PAD * 3, "priority": 0, "inputs": SMALL, "b": PAD}, ["OFFLINE", "LONG"]),
    ],
)
def test_who_reads_and_writes_a_request(shared_inside, monkeypatch, path, body, desks):
    asked, ask = [], Clerks.ask
    monkeypatch.setattr(Clerks, "ask", lambda *args: asked.append(args[1].name) or ask(*args))
    assert shared_inside.post(path, **body).status_code == 200
    assert asked == desks


def test_a_query_waits_for_two_slices_of_large_reranks_at_most(start, lanes, later):
    server, passes = start(), Semaphore(0)
    lanes.ran.clear()
    lanes.before = lambda _, batch: batch.lengths.min() > 10 and passes.acquire(timeout=PATIENCE)
    try:
        reranks = [later(server.post, "/rerank", query=q, texts=LARGE) for q in ("a", "b", "c")]
        server.until_running(3)
        query = later(server.post, "/rerank", query="a", texts=SMALL)
        until(lambda: query.done() or server.stages() == ["running"] * 4)
        passes.release(2)
        assert query.result(PATIENCE / 2).status_code == 200
        assert sum(lanes.sequences()) < len(LARGE) / 10
    finally:
        passes.release(3 * len(LARGE))
    assert all(len(each.result().json()) == len(LARGE) for each in reranks)


def test_bulk_work_is_not_parsed_tokenized_or_written_in_the_servers_process(start, monkeypatch):
    server = start()
    monkeypatch.setattr("crosslane.server.apis.endpoint._decoder", None)
    monkeypatch.setattr(Packer, "__getattribute__", None)
    monkeypatch.setattr(Ending, "__call__", None)
    assert len(server.post("/embed", inputs=LARGE).json()) == len(LARGE)
    ranks = server.post("/rerank", query="a", texts=BULK * 2, return_text=True).json()
    assert sorted(rank["text"] for rank in ranks) == sorted(BULK * 2)
    failed = server.post("/embed", inputs="cat")
    assert (failed.status_code, failed.json()["error_type"]) == (500, "Backend")


def test_a_killed_helper_fails_no_request(start):
    server = start()
    clerks = server.service.loaded.clerks
    os.kill(clerks._pools[Desk.OFFLINE].submit(clerks._shared, whoami).result(), signal.SIGKILL)
    assert len(server.post("/embed", inputs=LARGE).json()) == len(LARGE)


@pytest.mark.parametrize("priority", [0, 1])
def test_the_work_of_a_client_that_leaves_is_dropped(start, lanes, priority):
    server = start()
    lanes.ran.clear()
    body = json.dumps({"inputs": BULK * 5, "priority": priority}).encode()
    with lanes.held() as reached:
        with server.begin("/embed", body):
            assert reached.wait(PATIENCE)
        until(lambda: server.ended)
    assert server.post("/embed", inputs="cat", priority=priority).status_code == 200
    assert server.ended[0].status == 499
    assert sum(lanes.sequences()) < len(BULK)


@pytest.fixture
def sweep(monkeypatch):
    """Does what a minute's wait would."""

    def sweep(server):
        monkeypatch.setattr(service_module, "PATIENCE", 0)
        (exchange,) = server.service.running.values()
        exchange._task.get_loop().call_soon_threadsafe(server.service.tick)

    return sweep


def test_a_body_that_never_ends_gets_408(start, sweep):
    server = start()
    with server.begin("/embed", b'{"inputs": ', length=100) as connection:
        until(lambda: server.service.admission.arriving)
        sweep(server)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_a_client_that_never_reads_loses_its_place(start, sweep):
    server = start()
    body = json.dumps({"inputs": BULK * 3}).encode()  # for a reply of 20 MB
    with server.begin("/embed_all", body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        sweep(server)
        until(lambda: server.ended)
    assert server.ended[0].fault == "request_timeout"


def test_connections_that_say_nothing_are_closed_and_busy_ones_are_not(start, lanes, later):
    server, sweeper = start(), Sweeper(80)
    with holding_bulk(lanes), socket.create_connection(server.address, PATIENCE) as silent:
        busy = later(server.post, "/embed", inputs=LARGE)
        server.until_running(1)
        silent.sendall(b"POST /emb")
        until(lambda: len(server.connections) == 2)
        loop = next(iter(server.connections)).loop
        for now in (0, 80):
            loop.call_soon_threadsafe(sweeper.sweep, server.connections, now)
        until(lambda: len(server.connections) == 1)
    assert busy.result().status_code == 200


def test_concurrent_queries_share_batches_and_get_their_own_vectors(start, lanes):
    server, texts = start(), [f"cat {index}" for index in range(8)]
    expected = server.post("/embed", inputs=texts).json()
    lanes.ran.clear()
    with ThreadPoolExecutor(9) as pool:
        with lanes.held() as reached:
            pool.submit(server.post, "/embed", inputs=BULK[:50])
            assert reached.wait(PATIENCE)
            replies = [pool.submit(server.post, "/embed", inputs=text) for text in texts]
            server.until_running(9)
        assert_close(np.vstack([reply.result().json() for reply in replies]), expected)
    assert max((batch.lengths < 10).sum() for batch in lanes.ran["cpu"]) > 1
