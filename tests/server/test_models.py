"""Other models than the shared server's: how one is chosen, and what its flags change."""

import shutil

import numpy as np
import pytest
from huggingface_hub import InferenceClient, constants
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from tests.server import oracle
from tests.server.oracle import LONG
from tests.server.running import serving
from tests.tiny_checkpoints import TEXTS, WIDTH, assert_close, expected_vectors, save_modules

FEW = list(filter(None, TEXTS))
PROMPTS = {"query": "query: ", "passage": "the passage is "}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    prompted = shutil.copytree(tiny("bert", "plain"), tmp_path_factory.mktemp("models") / "model")
    save_modules(prompted, Pooling(WIDTH, include_prompt=False), Dense(WIDTH, 24), prompts=PROMPTS)
    return {
        "a/ranker": tiny("roberta", "reranker"),
        "a/roberta": tiny("roberta", "embedder"),
        "a/twin": prompted,
        "b/twin": tiny("bert", "classifier", problem_type="multi_label_classification"),
    }


@pytest.fixture(scope="module")
def several(models):
    names = [word for name in models for word in ("--name", name)]
    with serving(*models.values(), *names) as server:
        yield server


@pytest.mark.parametrize(
    ("base", "model", "chosen"),
    [
        ("", None, "a/roberta"),
        ("", "a/twin", "a/twin"),
        ("", "roberta", "a/roberta"),
        ("/models/a/twin", None, "a/twin"),
        ("/models/a%2Ftwin", "a/roberta", "a/twin"),
        ("/models/roberta/offline", "other", "a/roberta"),
        ("/offline/models/a/twin", "other", "a/twin"),
    ],
)
def test_a_model_is_chosen_by_name_or_url(several, models, base, model, chosen):
    reply = several.post(f"{base}/v1/embeddings", input="the cat", model=model).json()
    assert reply["model"] == chosen
    expected = expected_vectors(models[chosen], "the cat", normalize_embeddings=True)
    assert_close(reply["data"][0]["embedding"], expected)


@pytest.mark.parametrize(("base", "model"), [("", "other"), ("", "twin"), ("/models/twin", None)])
def test_a_name_that_could_mean_several_is_not_found(several, base, model):
    reply = several.post(f"{base}/v1/embeddings", input="a", model=model)
    assert reply.status_code == 404
    assert reply.json()["error"]["code"] == "model_not_found"
    assert "use a/ranker, a/roberta, a/twin, b/twin" in reply.json()["error"]["message"]


def test_a_models_card_is_found_by_either_name(several):
    for name in ("a/roberta", "a%2Froberta", "roberta"):
        assert several.http.get(f"/v1/models/{name}").json()["id"] == "a/roberta"


def test_feature_extraction_passes_over_a_reranker(several, models, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or it calls the Hub too
    found = InferenceClient(several.url, token="none").feature_extraction(FEW)
    assert_close(found, expected_vectors(models["a/roberta"], FEW))


@pytest.mark.parametrize("side", ["right", "left"])
def test_roberta(several, models, side):
    folder, options = models["a/roberta"], {"truncation_direction": side}
    expected = oracle.mean_vectors(folder, FEW, side)
    rows = [oracle.tokenizer(folder)(FEW, add_special_tokens=s).input_ids for s in (True, False)]
    for inputs in (FEW, *rows):
        reply = several.post("/embed", inputs=inputs, normalize=False, **options)
        assert_close(reply.json(), expected)
    found = several.post("/embed_all", inputs=FEW, **options).json()
    assert_close(np.concatenate(found), np.concatenate(oracle.hidden_states(folder, FEW, side)))
    ranks = several.post("/rerank", query="the cat", texts=TEXTS, **options).json()
    scores = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
    assert_close(scores, oracle.scores(models["a/ranker"], "the cat", TEXTS, side))


def test_robertas_tokens(several, models):
    expected = oracle.tokenizer(models["a/roberta"])(FEW).input_ids
    found = several.post("/tokenize", model="roberta", inputs=FEW).json()
    assert [[token["id"] for token in row] for row in found] == expected
    for text, row in zip(FEW, found, strict=True):
        for token in row[1:-1]:
            assert text.encode()[token["start"] : token["stop"]].decode() == token["text"]
    assert several.post("/decode", model="roberta", ids=expected[:4]).json() == FEW[:4]


@pytest.mark.parametrize("name", [None, "query", "passage"])
def test_prompts_and_a_dense_layer(several, models, name):
    folder, options = models["a/twin"], {"model": "a/twin", "prompt_name": name}
    expected = expected_vectors(folder, FEW, prompt_name=name)
    for inputs in (FEW, oracle.tokenizer(folder)(FEW).input_ids):
        reply = several.post("/embed", inputs=inputs, normalize=False, **options)
        assert_close(reply.json(), expected)
    expected = oracle.unit(expected)
    data = several.post("/v1/embeddings", input=FEW, **options).json()["data"]
    assert_close([item["embedding"] for item in data], expected)
    inputs = {"source_sentence": FEW[0], "sentences": FEW}
    reply = several.post("/models/a/twin/similarity", inputs=inputs, parameters=options)
    assert_close(reply.json(), expected @ expected[0])
    whole = PROMPTS.get(name, "") + "cat"
    found = several.post("/embed_all", inputs="cat", **options).json()
    assert_close(found, oracle.hidden_states(folder, [whole]))
    (tokens,) = several.post("/tokenize", inputs="cat", **options).json()
    assert [token["id"] for token in tokens] == oracle.tokenizer(folder)(whole).input_ids


def test_independent_labels_get_a_sigmoid(several, models):
    found = several.post("/predict", model="b/twin", inputs="the cat").json()
    (expected,) = oracle.sigmoid(oracle.logits(models["b/twin"], [["the cat"]]))
    assert_close([each["score"] for each in found], sorted(expected, reverse=True))


@pytest.mark.parametrize(("pooling", "token"), [("cls", 0), ("last-token", -1)])
def test_pooling_and_a_default_prompt(folders, pooling, token):
    folder, texts = folders["embedder"], ["the cat", LONG] * 30
    with serving(folder, "--pooling", pooling, "--default-prompt", "blue ") as server:
        found = server.post("/embed", inputs=texts, normalize=False).json()
        kind = server.http.get("/info").json()["model_type"]
    states = oracle.hidden_states(folder, ["blue " + text for text in texts[:2]])
    assert_close(found, [rows[token] for rows in states] * 30)
    assert kind == {"embedding": {"pooling": pooling.replace("-", "_")}}


def test_a_default_prompts_name_and_no_auto_truncate(models):
    folder = models["a/twin"]
    with serving(folder, "--default-prompt-name", "passage", "--no-auto-truncate") as server:
        for given, used in ((None, "passage"), ("query", "query")):
            reply = server.post("/embed", inputs=FEW, prompt_name=given, truncate=True)
            assert_close(reply.json(), oracle.unit(expected_vectors(folder, FEW, prompt_name=used)))
        assert server.post("/embed", inputs=LONG).status_code == 422
        assert server.post("/v1/embeddings", input=LONG).status_code == 400
        assert server.http.get("/info").json()["auto_truncate"] is False


@pytest.mark.hub
def test_real_models(hub_model):
    embedder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    reranker = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    query = "How long do you boil an egg?"
    texts = ["Paris is in France.", "Boil an egg for seven minutes.", "Crème brûlée, 猫. " * 200]
    with serving(embedder, reranker) as server:
        data = server.post("/v1/embeddings", model="all-MiniLM-L6-v2", input=texts).json()["data"]
        ranks = server.post("/v2/rerank", query=query, documents=texts).json()["results"]
        states = server.post("/embed_all", inputs=texts).json()
    assert_close([item["embedding"] for item in data], expected_vectors(embedder, texts))
    expected = oracle.scores(reranker, query, texts)
    assert [rank["index"] for rank in ranks] == np.argsort(-expected).tolist()
    scores = [rank["relevance_score"] for rank in ranks]
    np.testing.assert_allclose(scores, sorted(expected, reverse=True), rtol=1e-3)
    expected = expected_vectors(embedder, texts, output_value="token_embeddings")
    for found, rows in zip(states, expected, strict=True):
        np.testing.assert_allclose(found, rows, atol=1e-3)
