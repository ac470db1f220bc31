"""Decoders in every part that they can play, on the cpu, give what the library gives."""

import pytest

import crosslane
from tests.batches.clients import keeping, line
from tests.gguf.writer import save
from tests.server.running import PATIENCE, serving
from tests.tiny_checkpoints import assert_close
from tests.tiny_decoders import save_decoder, save_embedder, save_reranker

CHAT = "/v1/chat/completions"
HELLO, TEXTS = [{"role": "user", "content": "the cat"}], ["the cat sat", "a blue lighthouse"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    return {
        "gguf": save(save_decoder(root / "llama"), root / "llama.gguf", "Q8_0"),
        "qwen": save_decoder(root / "qwen", "qwen3"),
        "embedder": save_embedder(root / "embedder"),
        "reranker": save_reranker(root / "reranker"),
    }


@pytest.fixture(scope="module")
def client(paths, tmp_path_factory):
    names = [word for name in paths for word in ("--name", name)]
    flags = "--quantize", "q8_0", "--threads", 1
    with keeping(tmp_path_factory.mktemp("data"), *paths.values(), *names, *flags) as client:
        yield client


@pytest.mark.parametrize("name", ["gguf", "qwen"])
def test_a_quantized_generator(client, paths, name):
    with crosslane.load(paths[name], "cpu", "fp32", 1, quantize="q8_0") as model:
        expected = model.generate(HELLO, 1, logprobs=0)
    body = {"model": name, "messages": HELLO, "max_tokens": 1, "temperature": 0, "logprobs": True}
    (result,), _ = client.results(client.begin([line("a", CHAT, **body)], CHAT))
    for reply in (client.server.post(CHAT, **body).json(), result["response"]["body"]):
        (token,) = reply["choices"][0]["logprobs"]["content"]
        assert token["logprob"] == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)


def test_of_two_generators_the_first_is_the_default_and_no_guess_is_made(client):
    assert client.server.post(CHAT, messages=HELLO, max_tokens=1).json()["model"] == "gguf"
    assert client.server.post(CHAT, messages=HELLO, model="gpt-5").status_code == 404


def test_an_embedder_and_a_reranker_are_not_quantized_with_them(client, paths):
    server = client.server
    with crosslane.load(paths["embedder"], "cpu", "fp32", 1) as model:
        assert_close(server.post("/embed", inputs=TEXTS).json(), model.embed(TEXTS))
    assert server.post("/embed_all", inputs=TEXTS).status_code == 200
    with crosslane.load(paths["reranker"], "cpu", "fp32", 1) as model:
        expected = model.rerank("the dog", TEXTS)
    ranks = server.post("/rerank", query="the dog", texts=TEXTS).json()
    assert {r["index"]: r["score"] for r in ranks} == pytest.approx(dict(enumerate(expected)), 1e-4)


def test_a_flag_that_no_model_can_use_stops_the_server(paths):
    with serving(paths["embedder"], "--cache", "1GiB", ready=False) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "--cache is for models that generate text" in server.log_text()
