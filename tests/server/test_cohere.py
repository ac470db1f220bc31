"""Cohere's own clients, and Jina's shapes, get the scores of Transformers."""

import cohere
import numpy as np
import pytest

from tests.server import oracle
from tests.server.oracle import LONG
from tests.tiny_checkpoints import TEXTS, assert_close

QUERY = "what is the cat"


@pytest.fixture(scope="module")
def clients(server):
    options = {"api_key": "none", "base_url": server.url, "max_retries": 0}
    return {"1": cohere.Client(**options), "2": cohere.ClientV2(**options)}


@pytest.fixture(params=["1", "2"])
def client(request, clients):
    return clients[request.param]


def test_embedding_texts(clients, folders):
    texts = [text for text in TEXTS if text]
    expected = oracle.unit(oracle.mean_vectors(folders["embedder"], texts))
    older = clients["1"].embed(texts=texts, model="embed-english-v3.0", input_type="clustering")
    assert_close(older.embeddings, expected)
    assert older.texts == texts
    options = {"texts": texts, "model": "embedder", "input_type": "clustering"}
    reply = clients["2"].embed(**options, embedding_types=["float", "binary", "ubinary"])
    assert_close(reply.embeddings.float_, expected)
    signs = np.unpackbits(np.array(reply.embeddings.ubinary, np.uint8), axis=1)
    assert (signs == (np.array(reply.embeddings.float_) > 0)).all()
    assert (np.array(reply.embeddings.ubinary) - 128 == reply.embeddings.binary).all()
    assert reply.meta.billed_units.input_tokens == oracle.token_count(folders["embedder"], texts)
    with pytest.raises(cohere.BadRequestError, match="int8"):
        clients["2"].embed(**options, embedding_types=["int8"])
    with pytest.raises(cohere.BadRequestError, match="text 0 has more than"):
        clients["2"].embed(**options | {"texts": [LONG]}, truncate="NONE")


def scores_of(reply):
    """In the documents' order."""
    scores = [result.relevance_score for result in reply.results]
    assert scores == sorted(scores, reverse=True)
    by_index = {result.index: result.relevance_score for result in reply.results}
    return [by_index[index] for index in range(len(scores))]


def extra(**fields):
    return {"request_options": {"additional_body_parameters": fields}}


@pytest.mark.parametrize("version", ["1", "2"])
def test_scores_and_usage(clients, folders, version):
    reply = clients[version].rerank(model="rerank-v3.5", query=QUERY, documents=TEXTS)
    assert_close(scores_of(reply), oracle.scores(folders["reranker"], QUERY, TEXTS))
    tokens = oracle.token_count(folders["reranker"], [QUERY] * len(TEXTS), TEXTS)
    assert (reply.meta.api_version.version, reply.meta.tokens.input_tokens) == (version, tokens)
    assert reply.id


@pytest.mark.parametrize("top_n", [1, 3, 100])
def test_top_n(client, folders, top_n):
    reply = client.rerank(model="reranker", query=QUERY, documents=TEXTS, top_n=top_n)
    expected = np.argsort(-oracle.scores(folders["reranker"], QUERY, TEXTS))[:top_n]
    assert [result.index for result in reply.results] == expected.tolist()


def test_documents_are_given_back_only_if_asked(clients):
    documents = ["the cat", {"text": 'a "猫"\n', "id": "7"}]
    reply = clients["1"].rerank(query=QUERY, documents=documents, return_documents=True)
    found = {result.index: result.document.dict() for result in reply.results}
    assert found == {0: {"text": "the cat"}, 1: documents[1]}
    reply = clients["1"].rerank(query=QUERY, documents=documents)
    assert [result.document for result in reply.results] == [None, None]


@pytest.mark.parametrize(
    ("fields", "text"),
    [(None, "cat"), (["title"], "dog"), (["title", "text"], "title: dog\ntext: cat")],
)
def test_rank_fields(clients, folders, fields, text):
    documents = [{"text": "cat", "title": "dog", "other": "river"}]
    reply = clients["1"].rerank(query=QUERY, documents=documents, rank_fields=fields)
    assert_close(scores_of(reply), oracle.scores(folders["reranker"], QUERY, [text]))


@pytest.mark.parametrize(("side", "kept"), [("right", "the cat sat"), ("left", "blue green dog")])
def test_max_tokens_per_doc(clients, folders, side, kept):
    documents = ["the cat sat " + "on " * 900 + "blue green dog", "river bank"]
    options = {"max_tokens_per_doc": 3, **extra(truncation_direction=side)}
    reply = clients["2"].rerank(model="reranker", query=QUERY, documents=documents, **options)
    assert_close(scores_of(reply), oracle.scores(folders["reranker"], QUERY, [kept, "river bank"]))


@pytest.mark.parametrize("priority", [0, 5])
def test_a_large_list_keeps_its_indexes(clients, folders, priority):
    texts = oracle.sentences(100)
    picks = np.random.default_rng(0).integers(len(texts), size=1500)
    documents = [texts[pick] for pick in picks]
    raw = clients["2"].v2.with_raw_response.rerank(
        model="reranker", query=QUERY, documents=documents, priority=priority
    )
    assert raw.headers["x-priority"] == ("offline" if priority else "online")
    assert_close(scores_of(raw.data), oracle.scores(folders["reranker"], QUERY, texts)[picks])


@pytest.mark.parametrize("copies", [1, 200])
def test_jinas_shapes(server, folders, copies):
    documents = [{"text": "the dog", "tags": [1, {"a": None}]}, {"text": "river bank"}] * copies
    body = {"query": QUERY, "documents": documents, "return_documents": True}
    reply = server.post("/v1/rerank", model="jina-reranker-v2-base-multilingual", **body).json()
    texts = [document["text"] for document in documents[:2]]
    tokens = copies * oracle.token_count(folders["reranker"], [QUERY] * 2, texts)
    assert (reply["model"], reply["usage"]) == ("reranker", {"total_tokens": tokens})
    results = sorted(reply["results"], key=lambda result: result["index"])
    assert [result["document"] for result in results] == documents
    expected = np.tile(oracle.scores(folders["reranker"], QUERY, texts), copies)
    assert_close([result["relevance_score"] for result in results], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": []}, "empty"),
        ({"top_n": 0}, "top_n"),
        ({"model": "embedder"}, "embedder cannot rerank"),
        ({"documents": ["a", LONG], **extra(truncate=False)}, "text 1 has more than"),
    ],
)
def test_the_client_raises_its_own_errors(client, options, message):
    with pytest.raises(cohere.BadRequestError) as caught:
        client.rerank(**{"model": "reranker", "query": QUERY, "documents": ["a"]} | options)
    assert message in caught.value.body["message"]
