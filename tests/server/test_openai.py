"""OpenAI's own client gets the vectors of Transformers and sentence-transformers."""

from base64 import b64decode

import numpy as np
import openai
import pytest

from tests.server import oracle
from tests.server.oracle import LONG
from tests.tiny_checkpoints import TEXTS, assert_close, expected_vectors

FEW = list(filter(None, TEXTS))


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def embed(client, inputs, model="embedder", **options):
    reply = client.embeddings.create(model=model, input=inputs, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


def test_each_encoding_gives_the_same_numbers(client, folders):
    vectors = embed(client, FEW)  # it asks for base64, and decodes it
    assert_close(vectors, expected_vectors(folders["embedder"], FEW))
    assert np.array_equal(np.float32(embed(client, FEW, encoding_format="float")), vectors)
    encoded = embed(client, FEW, encoding_format="base64")
    assert [np.frombuffer(b64decode(each), "<f4").tolist() for each in encoded] == vectors


def test_the_reply_has_every_field_that_the_client_declares(client, folders):
    raw = client.embeddings.with_raw_response.create(
        model="text-embedding-3-small", input=FEW, encoding_format="float", user="me"
    )
    reply = openai.types.CreateEmbeddingResponse.model_validate_json(raw.text)
    tokens = oracle.token_count(folders["embedder"], FEW)
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", tokens)
    assert reply.usage.total_tokens == tokens


def test_one_text_is_a_list_of_one(client, folders):
    assert_close(embed(client, "the cat"), expected_vectors(folders["embedder"], ["the cat"]))


@pytest.mark.parametrize("special", [True, False])
def test_token_ids(client, folders, special):
    rows = oracle.tokenizer(folders["embedder"])(FEW, add_special_tokens=special).input_ids
    expected = oracle.unit(oracle.mean_vectors(folders["embedder"], FEW))
    assert_close(embed(client, rows), expected)
    assert_close(embed(client, rows[0]), expected[:1])
    assert_close(embed(client, [FEW[0], rows[1]]), expected[:2])
    usage = client.embeddings.create(model="embedder", input=rows).usage
    assert usage.total_tokens == oracle.token_count(folders["embedder"], FEW)


@pytest.mark.parametrize("dimensions", [1, 17, 64])
def test_dimensions_are_cut_and_then_normalized(client, folders, dimensions):
    expected = oracle.unit(oracle.mean_vectors(folders["embedder"], FEW)[:, :dimensions])
    assert_close(embed(client, FEW, dimensions=dimensions), expected)


def test_truncation_may_be_from_the_left_or_off(client, folders):
    expected = oracle.unit(oracle.mean_vectors(folders["embedder"], [LONG], "left"))
    ids = oracle.tokenizer(folders["embedder"])(LONG).input_ids
    for inputs in (LONG, ids):
        assert_close(embed(client, inputs, extra_body={"truncation_direction": "left"}), expected)
        with pytest.raises(openai.BadRequestError, match="more than the model's 48 tokens"):
            embed(client, inputs, extra_body={"truncate": False})


@pytest.mark.parametrize(("priority", "encoding"), [(0, "float"), (1, openai.omit)])
def test_a_large_list_comes_back_in_order(client, folders, priority, encoding):
    texts = oracle.sentences(300)
    picks = np.random.default_rng(0).integers(len(texts), size=2500)  # past OpenAI's own limit
    inputs = [texts[pick] for pick in picks]
    reply = client.embeddings.create(
        model="embedder", input=inputs, encoding_format=encoding, extra_body={"priority": priority}
    )
    assert [item.index for item in reply.data] == list(range(len(picks)))
    expected = expected_vectors(folders["embedder"], texts)[picks]
    assert_close([item.embedding for item in reply.data], expected)
    assert reply.usage.total_tokens == oracle.token_count(folders["embedder"], inputs) > 2**15


@pytest.mark.parametrize("base", ["", "/offline/v1", "/models/embedder/v1"])
def test_other_base_urls(client, server, folders, base):
    vectors = embed(client.with_options(base_url=server.url + base), "the cat", model="any")
    assert_close(vectors, expected_vectors(folders["embedder"], ["the cat"]))


def test_models(client):
    assert [model.id for model in client.models.list()] == ["embedder", "reranker", "classifier"]
    raw = client.models.with_raw_response.retrieve("reranker")
    assert openai.types.Model.model_validate_json(raw.text).id == "reranker"
    with pytest.raises(openai.NotFoundError, match="use embedder, reranker, classifier"):
        client.models.retrieve("gpt-4")


@pytest.mark.parametrize(
    ("options", "status", "code"),
    [
        ({"inputs": ""}, 400, "empty_input"),
        ({"inputs": [[999999]]}, 400, "invalid_value"),
        ({"inputs": "a", "dimensions": 65}, 400, "invalid_value"),
        ({"inputs": "a", "model": "reranker"}, 400, "wrong_model"),
        ({"inputs": ["a"] * 16385}, 413, "request_too_large"),
    ],
)
def test_the_client_raises_its_own_errors(client, options, status, code):
    with pytest.raises(
        openai.BadRequestError if status == 400 else openai.APIStatusError
    ) as caught:
        embed(client, **options)
    error = caught.value
    assert (error.status_code, error.code, error.type) == (status, code, "invalid_request_error")
    assert error.request_id
