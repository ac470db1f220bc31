"""TEI's routes, raw and through `huggingface_hub`, give the values of Transformers."""

import re

import numpy as np
import pytest
from huggingface_hub import InferenceClient, constants
from huggingface_hub.errors import BadRequestError, HfHubHTTPError

import crosslane
from tests.server import oracle
from tests.server.oracle import LONG
from tests.tiny_checkpoints import MAX_LENGTH, TEXTS, assert_close, expected_vectors

FEW = list(filter(None, TEXTS))
QUERY = "what is the cat"
LABELS = ["red", "green", "blue"]


@pytest.fixture
def hub_client(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or it calls the Hub too
    return lambda base="": InferenceClient(server.url + base, token="none")


def by_label(predictions):
    scores = [each["score"] for each in predictions]
    assert scores == sorted(scores, reverse=True)
    found = {each["label"]: each["score"] for each in predictions}
    return [found[label] for label in LABELS]


@pytest.mark.parametrize("base", ["", "/embed", "/invocations", "/offline", "/models/embedder"])
def test_feature_extraction(hub_client, folders, base):
    expected = oracle.unit(oracle.mean_vectors(folders["embedder"], FEW))
    assert_close(hub_client(base).feature_extraction(FEW), expected)
    assert_close(hub_client(base).feature_extraction(FEW[0]), expected[:1])


def test_feature_extractions_options(hub_client, folders):
    extract, folder = hub_client().feature_extraction, folders["embedder"]
    means = oracle.mean_vectors(folder, FEW)
    assert_close(extract(FEW, normalize=False), means)
    assert_close(extract(FEW, normalize=False, dimensions=9), means[:, :9])
    assert_close(extract(FEW, dimensions=9), oracle.unit(means[:, :9]))
    texts = ["a", LONG, "dog " * 5000 + LONG]
    for side in ("left", "right"):
        found = extract(texts, normalize=False, truncate=True, truncation_direction=side)
        assert_close(found, oracle.mean_vectors(folder, texts, side))


@pytest.mark.parametrize("side", ["Right", "Left"])
def test_without_truncation_the_limit_is_exact(server, side):
    options = {"truncate": False, "truncation_direction": side}
    for path, room, body in [
        ("/embed", MAX_LENGTH - 2, lambda text: {"inputs": ["a", text]}),
        ("/predict", MAX_LENGTH - 4, lambda text: {"inputs": [["a"], ["a", text]]}),
        ("/rerank", MAX_LENGTH - 4, lambda text: {"query": "a", "texts": ["a", text]}),
    ]:
        assert server.post(path, **body("cat " * room), **options).status_code == 200
        reply = server.post(path, **body("cat " * (room + 1)), **options)
        assert reply.status_code == 422
        assert reply.json()["error"].startswith("text 1 has more than the model's 48 tokens")


@pytest.mark.parametrize("base", ["", "/similarity"])
def test_sentence_similarity(hub_client, folders, base):
    source, *others = expected_vectors(folders["embedder"], [QUERY, *FEW])
    assert_close(hub_client(base).sentence_similarity(QUERY, FEW), others @ source)


def test_similaritys_parameters(server, folders):
    inputs = {"source_sentence": LONG, "sentences": ["the cat"]}
    a, b = oracle.unit(oracle.mean_vectors(folders["embedder"], [LONG, "the cat"], "left"))
    reply = server.post("/similarity", inputs=inputs, parameters={"truncation_direction": "left"})
    assert_close(reply.json(), [a @ b])
    reply = server.post("/similarity", inputs=inputs, parameters={"truncate": False})
    assert reply.status_code == 422


@pytest.mark.parametrize("base", ["/models/classifier", "/models/classifier/predict"])
def test_text_classification(hub_client, folders, base):
    classify = hub_client(base).text_classification
    (logits,) = oracle.logits(folders["classifier"], [[QUERY]])
    assert_close(by_label(classify(QUERY)), oracle.softmax(logits))
    assert_close(by_label(classify(QUERY, function_to_apply="none")), logits)
    assert_close(by_label(classify(QUERY, function_to_apply="sigmoid")), oracle.sigmoid(logits))
    assert [each.label for each in classify(QUERY, top_k=1)] == [LABELS[logits.argmax()]]


def test_text_classification_passes_over_an_embedder_and_a_reranker(hub_client):
    assert {each.label for each in hub_client().text_classification(QUERY)} == {*LABELS}


@pytest.mark.parametrize(
    ("inputs", "row"), [("cat", ["cat"]), (["cat"], ["cat"]), (["cat", "dog"], ["cat", "dog"])]
)
def test_predict_one(server, folders, inputs, row):
    (logits,) = oracle.logits(folders["classifier"], [row])
    reply = server.post("/predict", model="classifier", inputs=inputs)
    assert_close(by_label(reply.json()), oracle.softmax(logits))


@pytest.mark.parametrize("side", ["right", "left"])
def test_predict_a_batch(server, folders, side):
    rows = [["cat"], ["cat", "dog"], [LONG], [LONG, "dog"], ["dog", LONG], [LONG, LONG], ["", "a"]]
    options = {"raw_scores": True, "truncation_direction": side}
    reply = server.post("/predict", model="classifier", inputs=rows, **options)
    assert_close(
        list(map(by_label, reply.json())), oracle.logits(folders["classifier"], rows, side)
    )
    assert reply.headers["x-truncated"] == "4"


@pytest.mark.parametrize("path", ["/rerank", "/"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_rerank(server, folders, path, side):
    for query, texts in ((QUERY, TEXTS), (LONG, ["a", LONG])):
        logits = oracle.logits(folders["reranker"], [(query, text) for text in texts], side)[:, 0]
        order = np.argsort(-logits).tolist()
        body = {"query": query, "texts": texts, "truncation_direction": side}
        ranks = server.post(path, **body).json()
        assert [set(rank) for rank in ranks] == [{"index", "score"}] * len(texts)
        assert_close([rank["score"] for rank in ranks], oracle.sigmoid(logits[order]))
        ranks = server.post(path, **body, raw_scores=True, return_text=True).json()
        assert [(rank["index"], rank["text"]) for rank in ranks] == [(i, texts[i]) for i in order]
        assert_close([rank["score"] for rank in ranks], logits[order])


@pytest.mark.parametrize("base", ["", "/offline"])
def test_embed_all_is_the_last_hidden_state(server, folders, base):
    found = server.post(f"{base}/embed_all", inputs=FEW).json()
    for rows, states in zip(found, oracle.hidden_states(folders["embedder"], FEW), strict=True):
        assert_close(rows, states)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("copies", [1, 40])
def test_tokenize_and_decode(server, folders, special, copies):
    tokenizer, texts = oracle.tokenizer(folders["embedder"]), TEXTS * copies
    expected = tokenizer(texts, add_special_tokens=special).input_ids
    found = server.post("/tokenize", inputs=texts, add_special_tokens=special).json()
    assert [[token["id"] for token in row] for row in found] == expected
    decoded = server.post("/decode", ids=expected, skip_special_tokens=not special).json()
    assert decoded == tokenizer.backend_tokenizer.decode_batch(expected, not special)


def test_tokenize_counts_bytes(server):
    (found,) = server.post("/tokenize", inputs="é 猫 \U0001f408 Cats").json()
    assert [(t["text"], t["special"], t["start"], t["stop"]) for t in found] == [
        ("[CLS]", True, None, None),
        ("é", False, 0, 2),
        ("猫", False, 3, 6),
        ("\U0001f408", False, 7, 11),
        ("Cat", False, 12, 15),
        ("s", False, 15, 16),
        ("[SEP]", True, None, None),
    ]
    assert server.post("/decode", ids=[token["id"] for token in found]).json() == ["e cats"]


def test_info(server, folders):
    found = server.http.get("/info").json()
    assert found.pop("max_batch_tokens") >= MAX_LENGTH
    assert found.pop("crosslane")["precision"] == "fp32"
    assert found == {
        "model_id": str(folders["embedder"]),
        "model_sha": None,
        "model_dtype": "float32",
        "served_model_name": "embedder",
        "model_type": {"embedding": {"pooling": "mean"}},
        "max_concurrent_requests": 1024,
        "max_input_length": MAX_LENGTH,
        "max_batch_requests": None,
        "max_client_batch_size": 16384,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": crosslane.__version__,
        "sha": None,
        "docker_label": None,
    }
    assert server.http.get("/models/reranker/info").json()["model_type"] == {
        "reranker": {"id2label": {"0": "score"}, "label2id": {"score": 0}}
    }
    kind = server.http.get("/models/classifier/info").json()["model_type"]
    assert kind["classifier"]["label2id"] == {"red": 0, "green": 1, "blue": 2}


def test_headers(server, folders):
    headers = server.post("/embed", inputs=FEW).headers
    assert int(headers["x-compute-tokens"]) == oracle.token_count(folders["embedder"], FEW)
    assert int(headers["x-compute-characters"]) == sum(map(len, FEW))
    lengths = map(len, oracle.tokenizer(folders["embedder"])(FEW).input_ids)
    assert int(headers["x-truncated"]) == sum(length > MAX_LENGTH for length in lengths) > 0
    assert (headers["x-priority"], headers["x-lane"]) == ("online", "cpu")
    times = {k: float(v) for k, v in re.findall(r"(\w+);dur=([\d.]+)", headers["server-timing"])}
    names = {"tokenization": "tokenize", "queue": "queue", "inference": "compute", "total": "total"}
    for name, own in names.items():
        assert -0.001 <= times[own] - int(headers[f"x-{name}-time"]) <= 1
    assert 0 < times["tokenize"] + times["queue"] + times["compute"] <= times["total"] + 0.002


def test_the_client_raises_its_own_errors(hub_client):
    with pytest.raises(BadRequestError, match="text 0 is empty"):
        hub_client().feature_extraction("")
    with pytest.raises(HfHubHTTPError, match="has no prompt named 'other'") as caught:
        hub_client().feature_extraction("a", prompt_name="other")
    assert caught.value.response.status_code == 422
    with pytest.raises(HfHubHTTPError, match="classifier cannot embed") as caught:
        hub_client("/models/classifier").sentence_similarity("a", ["b"])
    assert caught.value.response.status_code == 424
