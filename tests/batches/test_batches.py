import gzip
import json
import re

import openai
import pytest

from crosslane.server.batches import blocks
from crosslane.server.batches.survey import Cut
from crosslane.server.catalog import Catalog
from crosslane.server.settings import Limits
from tests.batches.clients import Client, ids, keeping, line, numbered, texts, vectors
from tests.server.running import serving
from tests.tiny_checkpoints import assert_close, expected_vectors


def test_a_batch_gives_each_lines_vectors_in_order(client, embedder):
    batch = client.begin(numbered(700), metadata={"job": "<nightly>"})
    assert (batch.status, batch.output_file_id) == ("validating", None)
    output, errors = client.results(batch)
    assert (ids(output), errors) == ([f"id-{index}" for index in range(700)], [])
    assert_close(vectors(output)[::20], expected_vectors(embedder, texts(700)[::20]))
    done = client.batches.retrieve(batch.id)
    assert (done.status, done.model, done.metadata) == (
        "completed",
        "embedder",
        {"job": "<nightly>"},
    )
    assert done.created_at <= done.in_progress_at <= done.completed_at < done.expires_at
    used = sum(each["response"]["body"]["usage"]["total_tokens"] for each in output)
    assert (done.usage.total_tokens, done.error_file_id, done.errors) == (used, None, None)
    assert client.files.retrieve(done.output_file_id).purpose == "batch_output"
    metrics = client.server.http.get("/metrics").text
    assert re.search(r"^crosslane_batches_total.*embedder.*offline.* [1-9]", metrics, re.MULTILINE)


def test_the_metrics_count_the_inputs_of_a_line_as_of_a_request(client):
    def counts():
        metrics = client.server.http.get("/metrics").text
        names = "inputs", "truncated_inputs", "tokens"
        pattern = r'^crosslane_{}_total{{model="other",priority="offline"}} (\d+)'
        return [int(re.search(pattern.format(name), metrics, re.MULTILINE)[1]) for name in names]

    body = {"model": "other", "input": ["cat", "cat " * 1000, "mat"]}
    before = counts()
    assert client.server.post("/offline/v1/embeddings", **body).status_code == 200
    between = counts()
    client.results(client.begin([line("good", **body), line("bad", input=["cat", ""])]))
    of_request = [b - a for a, b in zip(before, between, strict=True)]
    assert of_request[:2] == [3, 1]
    assert [b - a for a, b in zip(between, counts(), strict=True)] == of_request


@pytest.mark.parametrize(
    ("endpoint", "bodies"),
    [
        (
            "/v1/embeddings",
            [{"input": texts(9), "dimensions": 5}, {"input": [[7, 8], [9]]}, {"input": "cat"}],
        ),
        (
            "/v2/rerank",
            [
                {"query": "cat", "documents": texts(9), "top_n": 2},
                {"query": "a", "documents": ["b"]},
            ],
        ),
    ],
)
def test_a_line_gets_what_its_route_would_give(client, endpoint, bodies):
    lines = [line(str(index), endpoint, **body) for index, body in enumerate(bodies)]
    output, _ = client.results(client.begin(lines, endpoint))
    for result, body in zip(output, bodies, strict=True):
        replies = result["response"]["body"], client.server.post(endpoint, **body).json()
        found, expected = (
            [each.get("embedding") or [each["index"], each["relevance_score"]] for each in items]
            for items in (reply.get("data") or reply["results"] for reply in replies)
        )
        assert_close(found, expected)


BAD = [
    (b"not json", None, "not valid JSON"),
    (line("cut", input="a")[:-9], "cut", "not valid JSON"),
    (b"[1]", None, "Expected `object`"),
    (b'{"body": {"input": "a"}}', None, "custom_id"),
    (b'{"custom_id": "bare"}', "bare", "body"),
    (line(7, input="a"), None, "custom_id"),
    (line("x" * 513, input="a"), None, "512 characters"),
    (line("first", input="b"), None, "line 1 has the same custom_id"),
    (line("url", "/v1/chat/completions", input="a"), "url", "only POST /v1/embeddings"),
    (line("empty", input=""), "empty", "is empty"),
    (line("ids", input=[[999999]]), "ids", "token id outside"),
    (line("half", input="\ud800"), "half", "surrogate"),
    (line("latin", input="@").replace(b"@", b"\xe9"), "latin", "UTF-8"),
    (line("deep", input="a", x=0).replace(b"0", b"[" * 5000 + b"]" * 5000), "deep", "nested"),
    (line("model", input="a", model="other"), "model", "a batch of its own"),
    (line("kind", input="a", model="reranker"), "kind", "cannot embed"),
    (line("long", input="cat " * 100_000), "long", "limit is 100,000"),
]


def test_a_bad_line_fails_alone_with_its_number(client):
    lines = [b"\xef\xbb\xbf" + line("first", input="a")]
    for index, (bad, _, _) in enumerate(BAD):
        lines += [b" ", bad, line(f"good-{index}", input="cat")]
    batch = client.begin(b"\r\n".join(lines))
    output, errors = client.results(batch)
    assert ids(output) == ["first", *(f"good-{index}" for index in range(len(BAD)))]
    numbers = range(3, 3 * len(BAD) + 1, 3)
    for error, number, (_, custom_id, cause) in zip(errors, numbers, BAD, strict=True):
        assert (error["custom_id"], error["error"]["line"]) == (custom_id, number)
        assert error["error"]["message"].startswith(f"line {number}: ")
        assert cause in error["response"]["body"]["error"]["message"]
        assert 400 <= error["response"]["status_code"] < 500
    done = client.batches.retrieve(batch.id)
    assert (done.status, [each.line for each in done.errors.data]) == ("completed", [*numbers])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no requests"),
        (b"\n \n", "no requests"),
        (line("a", input="a").decode().encode("utf-16"), "UTF-16"),
        (gzip.compress(line("a", input="a"), mtime=0), "compressed"),
        (b"PK\x03\x04", "compressed"),
        (line("a", input="a") + b"\n" * 500_002, "blank lines"),
    ],
    ids=["empty", "blank", "utf-16", "gzip", "zip", "padded"],
)
def test_a_file_with_nothing_to_run_fails_its_batch(client, content, cause):
    batch = client.until(client.begin(content))
    assert (batch.status, batch.output_file_id) == ("failed", None)
    assert cause in batch.errors.data[0].message


def test_a_waiting_batch_is_cancelled_and_the_running_one_outlives_its_file(client, held):
    running, waiting = client.begin(numbered(50)), client.begin(numbered(5))
    client.until(running, lambda batch: batch.status == "in_progress")
    assert client.server.http.get("/status.json").json()["jobs"][0]["id"] == running.id
    client.files.delete(running.input_file_id)
    assert client.batches.cancel(waiting.id).status == "cancelling"
    output, errors = client.results(waiting)
    assert (output, ids(errors)) == ([], [f"id-{index}" for index in range(5)])
    assert {(each["response"], each["error"]["code"]) for each in errors} == {
        (None, "batch_cancelled")
    }
    assert client.batches.cancel(waiting.id).status == "cancelled"
    assert client.embeddings.create(model="embedder", input="a query").data
    client.hold.unlink()
    assert len(client.results(running)[0]) == 50
    with pytest.raises(openai.BadRequestError, match="already completed"):
        client.batches.cancel(running.id)


def test_a_batch_expires(client, held):
    batch = client.begin(numbered(5), completion_window="2s")
    _, errors = client.results(batch)
    assert [each["error"]["code"] for each in errors] == ["batch_expired"] * 5
    assert client.batches.retrieve(batch.id).expired_at >= batch.expires_at


def test_batches_are_listed_newest_first(client):
    made = [client.until(client.begin(numbered(1))).id for _ in range(3)]
    assert [batch.id for batch in client.batches.list(limit=2)][:3] == made[::-1]
    with pytest.raises(openai.BadRequestError, match="no id in this list"):
        client.batches.list(after="batch_none")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_file_id": "../store.sqlite"}, "no file"),
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        ({"completion_window": "soon"}, "completion_window"),
        ({"metadata": {str(key): "" for key in range(17)}}, "metadata"),
        ({"output_expires_after": {"seconds": 10**30}}, "seconds"),
    ],
)
def test_a_bad_batch_is_refused(client, change, cause):
    good = {"input_file_id": client.upload(b"x").id, "endpoint": "/v1/embeddings"}
    with pytest.raises(openai.BadRequestError, match=cause):
        client.batches.create(**{"completion_window": "24h"} | good | change)
    with pytest.raises(openai.NotFoundError):
        client.batches.cancel("batch_none")


def test_the_routes_are_described(client):
    paths = client.server.http.get("/openapi.json").json()["paths"]
    assert {*paths["/v1/files/{id}"]} == {"get", "delete"}
    assert "BatchRequest" in json.dumps(paths["/v1/batches"]["post"])


def test_without_a_folder_the_routes_say_what_they_need(embedder):
    with serving(embedder) as server, pytest.raises(openai.NotFoundError, match="--data-dir"):
        Client(server).upload(b"x")


SPYING = """
from crosslane.cli import main
from crosslane.server.batches.runner import Runner
run, sizes = Runner._run_block, {}
async def spy(self, block):
    sizes[id(block)] = block.stop - block.start.offset
    self.log.event("block", bytes=sizes[id(block)], flying=sum(sizes.values()))
    try:
        return await run(self, block)
    finally:
        del sizes[id(block)]
Runner._run_block = spy
main()
"""


def test_large_lines_run_one_to_a_block_and_few_at_a_time(embedder, tmp_path):
    lines = [line(f"{index:02}", input="cat", user=" " * 2**22) for index in range(12)]
    with keeping(tmp_path, embedder, program=["-c", SPYING]) as client:
        assert len(client.results(client.begin(lines))[0]) == 12
        client.server.until_logged("batch", status="completed")
        spans = [each for each in client.server.events() if each["event"] == "block"]
    assert [each["bytes"] for each in spans] == [len(lines[0]) + 1] * 12
    assert max(each["flying"] for each in spans) < 3 * 2**22


def test_a_fault_of_ours_on_a_line_is_described_for_the_log(tmp_path, monkeypatch):
    (path := tmp_path / "input").write_bytes(b"\n" + line("a", input="a secret"))
    monkeypatch.setattr(blocks, "_job", lambda *_: {}["a secret"])
    block = blocks.Block(
        "batch_1", "/v1/embeddings", None, path, Cut(0, 1), path.stat().st_size, []
    )
    _, _, (crash,) = blocks.prepare(Catalog({}, Limits(), auto_truncate=True), block)
    assert (crash["id"], crash["error"]) == ("batch_req_1_2", "KeyError")
    assert "secret" not in str(crash)
