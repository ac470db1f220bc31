"""Every route that runs a model, at each priority. They run on the CPU too, so as not to rot."""

from base64 import b64decode

import numpy as np
import pytest

from tests.server import oracle
from tests.server.running import serving
from tests.tiny_checkpoints import TEXTS, cosines

FEW = list(filter(None, TEXTS))
MANY = oracle.sentences(150)  # for a helper process, and several slices
QUERY = "what is the cat"

pytestmark = pytest.mark.parametrize("texts", [FEW[:1], FEW, MANY], ids=["one", "few", "many"])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def placed(request, folders):
    if request.param == "cpu":
        yield request.getfixturevalue("server"), "cpu"
        return
    names = [word for name in folders for word in ("--name", name)]
    with serving(*folders.values(), *names, "--device", "cuda", "--precision", "fp16") as server:
        yield server, "cuda"


@pytest.fixture(params=["online", "offline"])
def post(request, placed):
    server, device = placed

    def post(path, **body):
        reply = server.post(path, priority=int(request.param == "offline"), **body)
        assert reply.status_code == 200, reply.text
        assert reply.headers["x-priority"] == request.param
        assert reply.headers["x-lane"].startswith(device)
        assert reply.headers["x-compute-type"].startswith("gpu" if device == "cuda" else "cpu")
        return reply.json()

    return post


def test_vectors(post, folders, texts):
    expected = oracle.mean_vectors(folders["embedder"], texts)
    data = post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
    decoded = [np.frombuffer(b64decode(item["embedding"]), "<f4") for item in data]
    for vectors in (decoded, post("/embed", inputs=texts), post("/", inputs=texts)):
        assert cosines(vectors, expected).min() > 0.9999
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)


def test_a_vector_for_each_token(post, folders, texts):
    expected = oracle.hidden_states(folders["embedder"], texts)
    found = post("/embed_all", inputs=texts)
    assert list(map(len, found)) == list(map(len, expected))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=0.05)


def test_similarity(post, folders, texts):
    source, *others = oracle.unit(oracle.mean_vectors(folders["embedder"], [QUERY, *texts]))
    found = post("/similarity", inputs={"source_sentence": QUERY, "sentences": texts})
    np.testing.assert_allclose(found, others @ source, atol=0.003)


def test_ranks(post, folders, texts):
    expected = oracle.scores(folders["reranker"], QUERY, texts)
    found = [[(r["index"], r["score"]) for r in post("/rerank", query=QUERY, texts=texts)]]
    for path in ("/v1/rerank", "/v2/rerank"):
        results = post(path, query=QUERY, documents=texts)["results"]
        found.append([(r["index"], r["relevance_score"]) for r in results])
    for ranks in found:
        np.testing.assert_allclose([score for _, score in sorted(ranks)], expected, atol=0.01)


def test_classes(post, folders, texts):
    rows = [[text] for text in texts]
    expected = oracle.softmax(oracle.logits(folders["classifier"], rows))
    predictions = post("/predict", model="classifier", inputs=rows)
    found = [{each["label"]: each["score"] for each in row} for row in predictions]
    in_order = [[row[label] for label in ("red", "green", "blue")] for row in found]
    np.testing.assert_allclose(in_order, expected, atol=0.01)
