"""--server, against real servers on loopback; and what --ray passes on."""

import json
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
import urllib3

from crosslane.cli import on_ray
from crosslane.jobs.outputs import Outputs
from crosslane.jobs.remote import client
from tests.cli.bulk import CPU, LONG, assert_same, read_rows, saved_texts, texts, write_corpus
from tests.server.running import serving

KEY = "sesame"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("served") / "model")
    settings = {
        "prompts": {"query": "blue ", "document": "green "},
        "default_prompt_name": "document",
    }
    settings["prompts"]["none"] = ""
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def server(model, tiny):
    limits = ["--max-inputs", 7, "--max-body", 2000, "--no-auto-truncate", "--threads", 1]
    with serving(model, tiny(head="reranker"), *limits, "--api-key", KEY) as server:
        yield server


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("CROSSLANE_API_KEY", KEY)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--no-normalize", "--prompt", "query"],
        ["--normalize", "--dimensions", 8, "--prompt", "none"],
        ["--prefix", "mat: "],
        ["--long-text", "refuse"],
    ],
)
def test_a_server_gives_the_vectors_of_a_local_run(cli, model, server, options):
    lines = ["", *texts(60), *[LONG] * 5, "", " ", "\ud800", "café"]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = ["embed", model, "in.jsonl", *options, "--rejects"]
    local, remote = cli(*command, "a", *CPU), cli(*command, "b", "--server", server.url)
    assert_same(remote.rows, local.rows)
    assert [row["row"] for row in read_rows("b")] == [row["row"] for row in read_rows("a")]
    assert f"on {server.url} in fp32" in remote.err
    assert remote.err.rpartition(";")[2] == local.err.rpartition(";")[2]  # the truncated
    server.until_logged("request", priority="offline")  # the log lags behind the replies
    assert {event["priority"] for event in server.events() if "priority" in event} == {"offline"}


def test_what_a_server_cannot_do_is_refused(cli, model, tiny, server, monkeypatch):
    def refusal(name, *more, url=server.url):
        return cli("embed", name, "--text", "cat", "--server", url, *more).refusal

    assert f"does not serve other; use {model}" in refusal("other")
    assert "cannot embed" in refusal(tiny(head="reranker"))
    assert "no prompt named 'poem'" in refusal("model", "--prompt", "poem")
    assert "from 1 to 64" in refusal("model", "--dimensions", 65)
    assert "number 2: the text is too large" in refusal("model", "--text", "a" * 3000)
    assert "does not answer as" in refusal("model", url=f"{server.url}/wrong")
    assert "not a server's URL" in refusal("model", url="3000")
    monkeypatch.setenv("CROSSLANE_API_KEY", "wrong")
    assert "set CROSSLANE_API_KEY" in refusal("model")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal("model", url=f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_retry_after_is_obeyed_for_longer_than_an_absence(server, monkeypatch):
    asking, waits = client.Client(server.url, "model", KEY, 1), []
    busy = [urllib3.HTTPResponse(status=429, headers={"Retry-After": "7"})] * 3
    request = asking._pool.request
    monkeypatch.setattr(
        asking._pool, "request", lambda *a, **k: busy.pop() if busy else request(*a, **k)
    )
    monkeypatch.setattr(asking._closed, "wait", waits.append)
    monkeypatch.setattr(client, "PATIENCE", 0)
    assert (asking.ask("/info").status, waits) == (200, [7, 7, 7])


def test_a_server_that_restarts_changes_or_is_lost(cli, tiny, stop_after, monkeypatch):
    write_corpus("in.jsonl", 600)
    cli("embed", tiny(), "in.jsonl", "-o", "whole.npy", *CPU)
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(tiny(), "--name", "m"))]
        url, write, plan = servers[0].url, Outputs.write, []

        def restart(model):
            servers[-1].process.kill()
            servers[-1].process.wait()
            if model:
                again = serving(model, "--name", "m", "--port", url.rpartition(":")[2], ready=False)
                servers.append(stack.enter_context(again))

        def write_then_meddle(self, found, tally):
            write(self, found, tally)
            if plan and tally.texts >= plan[0][0]:
                plan.pop(0)[1]()

        monkeypatch.setattr(Outputs, "write", write_then_meddle)
        command = ["embed", "m", "in.jsonl", "-o", "out.npy", "--server", url]
        other = tiny("roberta")
        plan += [(50, lambda: restart(tiny())), (250, lambda: restart(other))]
        assert "came back with another model" in cli(*command).err
        assert 250 <= saved_texts("out.npy") < 400
        assert "the model has changed" in cli(*command).refusal

        monkeypatch.setattr(client, "PATIENCE", 0.2)
        plan.append((50, lambda: restart(None)))
        assert "has been away" in cli(*command, "-o", "lost.npy").err
        assert saved_texts("lost.npy") >= 50
    assert "Resumed after" in cli("embed", tiny(), "in.jsonl", "-o", "out.npy", *CPU).err
    assert_same("out.npy", "whole.npy")


@pytest.mark.parametrize(
    ("flag", "others"),
    [
        ("--server", ["--device=cpu", "--precision=fp32", "--threads=1", "--revision=a"]),
        ("--server", ["--plan=cpu", "--gpu-memory=1GiB", "--trace=t", "--long-text=split"]),
        ("--ray", ["--server=a", "--text=a", "--rejects=a", "--restart", "--trace=t"]),
    ],
)
def test_options_that_cannot_work_there_are_refused(cli, flag, others):
    for other in others:
        refusal = cli("embed", "./none", flag, "nowhere", other).refusal
        assert other.partition("=")[0] in refusal
        assert f"cannot be used with {flag}" in refusal


def test_ray_is_given_the_job(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(on_ray, "run", lambda *arguments: calls.append(arguments))
    cli("embed", "m", "in", "-o", "out", "--ray", "local", "--dimensions", 8, "--column", "c")
    [(address, task, loader, input_, reading, output)] = calls
    found = address, task.dimensions, loader.name, input_, reading.column, output
    assert found == ("local", 8, "m", "in", "c", "out")
