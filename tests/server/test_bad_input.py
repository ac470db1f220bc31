"""Bad input gets a 4xx in its API's own shape, whether the event loop or a helper parses it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from crosslane.server.apis import ENDPOINTS
from crosslane.server.triage import Desk, desk_to_read, is_tiny
from tests.server import oracle
from tests.server.bodies import GOOD, places, replaced, spliced
from tests.server.running import serving
from tests.tiny_checkpoints import assert_close

OPENAI = "/v1/embeddings", "/embeddings"
COHERE, COHERE_EMBED = ("/v1/rerank", "/v2/rerank"), ("/v1/embed", "/v2/embed")
PADDING = b" " * 3000
DEEP = 100_000

every_route = pytest.mark.parametrize("path", GOOD)


def message_of(reply, path, status, tei=None):
    """`tei` is the status and type from TEI's routes."""
    assert reply.headers["content-type"] == "application/json"
    body, context = reply.json(), (reply.text[:300], path)
    if path in OPENAI:
        assert reply.status_code == status, context
        assert set(body["error"]) == {"message", "type", "param", "code"}
        return body["error"]["message"]
    if path in COHERE + COHERE_EMBED:
        assert reply.status_code == status, context
        assert (body["id"], body["detail"]) == (reply.headers["x-request-id"], body["message"])
        return body["message"]
    tei_status, kind = tei or (status, "Validation")
    assert reply.status_code == tei_status, context
    assert (set(body), body["error_type"]) == ({"error", "error_type"}, kind)
    return body["error"]


NOT_JSON = 400, (400, "Validation")
VALUE = 400, (422, "Validation")
EMPTY = 400, (400, "Empty")
WRONG_MODEL = 400, (424, "Backend")
TOO_LARGE = 413, (413, "Validation")


@pytest.fixture(params=[b"", PADDING], ids=["brief", "padded"])
def send(request, server):
    def send(path, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return server.http.post(path, content=request.param + content)

    return send


@pytest.fixture
def refusal(send):
    return lambda path, body, kind: message_of(send(path, body), path, *kind)


def with_inputs(path, items):
    """`items` are texts, or where a route takes them, lists of ids."""
    body = GOOD[path]
    if path == "/similarity":
        return replaced(body, ("inputs", "sentences"), items)
    field = next(name for name in ("input", "inputs", "documents", "texts", "ids") if name in body)
    return body | {field: [[item] for item in items] if path == "/predict" else items}


@every_route
def test_the_bodies_that_are_spoiled_below_are_good(send, path):
    content = json.dumps(GOOD[path]).encode()
    assert is_tiny([content], len(content))
    assert desk_to_read(ENDPOINTS[path], False, [PADDING], len(PADDING)) is not Desk.LOOP
    assert send(path, GOOD[path] | {"unknown": [{"a": 1.5}]}).status_code == 200


@every_route
def test_malformed_json(refusal, path):
    good = json.dumps(GOOD[path]).encode()
    spoiled = [b"", b"{", b"\0", b"inputs=a", good[:-1], good + b"}", good[:-1] + b",}"]
    spoiled += [good.replace(b'"', b"'"), good.decode().encode("utf-16")]
    spoiled += [spliced(GOOD[path], ("priority",), raw) for raw in (b"NaN", b"-Infinity", b"01")]
    spoiled += [spliced(GOOD[path], ("model",), raw) for raw in (b'"\n"', rb'"\x"', rb'"\u12"')]
    for body in spoiled:
        assert "JSON" in refusal(path, body, NOT_JSON)


@every_route
@pytest.mark.parametrize(("left", "right"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_deep_nesting(server, path, left, right):
    spots = [("unknown",), *([("documents", 1, "more")] * (path in COHERE))]
    for at in spots:
        body = spliced(GOOD[path], at, left * DEEP + b"1" + right * DEEP)
        assert "too deeply" in message_of(server.http.post(path, content=body), path, *NOT_JSON)
        for depth in (900, 1000, 2000):  # around Python's own limit, and brief if it is a list
            reply = server.http.post(path, content=spliced(GOOD[path], at, left * depth))
            message_of(reply, path, *NOT_JSON)


@every_route
def test_a_wrong_type_in_each_place(refusal, path):
    for body in (b"null", b"[]", b"7", b'"a"', b"{}"):
        refusal(path, body, VALUE)
    for at, part in places(GOOD[path]):
        message = refusal(path, replaced(GOOD[path], at, 1.5), VALUE)
        assert at[0] in message or "field 'text'" in message
        if type(part) is int:
            for raw in (b"true", b"1e999", b"9" * 5000):
                refusal(path, spliced(GOOD[path], at, raw), VALUE)


@every_route
def test_huge_and_negative_integers(send, refusal, path):
    for at, part in places(GOOD[path]):
        if type(part) is int:
            for number in (2**31, 2**64, 10**1000, -1, -(2**64)):
                body = replaced(GOOD[path], at, number)
                is_a_bound = at[-1] in ("top_n", "top_k", "max_tokens_per_doc") and number > 0
                if is_a_bound or at == ("priority",):
                    assert send(path, body).status_code == 200
                else:
                    refusal(path, body, VALUE)


@every_route
def test_what_is_not_a_character_in_each_string(send, refusal, path):
    for at, part in places(GOOD[path]):
        if isinstance(part, str):
            for text in ("\ud800", "a\udc00 and more"):
                assert "surrogate" in refusal(path, replaced(GOOD[path], at, text), NOT_JSON)
            for raw in (b'"\xff"', b'"\xed\xa0\x80"'):
                kind = VALUE if at[-1] == "text" else NOT_JSON
                refusal(path, spliced(GOOD[path], at, raw), kind)
    assert "surrogate" in refusal(path, {"model": "\ud83d"}, NOT_JSON)  # at the very end


@pytest.mark.parametrize("path", COHERE)
def test_a_documents_other_fields_cannot_spoil_the_reply(send, path):
    body = spliced(GOOD[path] | {"top_n": 2}, ("documents", 1, "more"), b'["\xff", 1e999]')
    results = send(path, body).json()["results"]
    assert {"text": "dog", "more": ["\ufffd", float("inf")]} in [r["document"] for r in results]


@pytest.mark.parametrize("path", [*OPENAI, "/embed", "/embed_all", "/decode", "/"])
def test_pitfall_ids_from_another_vocabulary(send, refusal, folders, path):
    size = len(oracle.tokenizer(folders["embedder"]))
    assert send(path, with_inputs(path, [[0, size - 1]])).status_code == 200
    for id_ in (size, 999999, -1):
        message = refusal(path, with_inputs(path, [[7], [7, id_]]), VALUE)
        assert message.startswith(f"text 1 has a token id outside the model's 0 to {size - 1}")
    assert "mix" in refusal(path, with_inputs(path, [7, [7]]), VALUE)


@every_route
def test_pitfall_empty_input(send, refusal, path):
    assert "empty" in refusal(path, with_inputs(path, []), EMPTY)
    body = with_inputs(path, [[7], []] if path == "/decode" else ["a", ""])
    if path in ("/tokenize", "/decode") or "query" in body:
        assert send(path, body).status_code == 200
    if path not in ("/tokenize", "/decode"):
        index = 2 if path == "/similarity" else 1
        assert f"text {index} is empty" in refusal(
            path, body | {"query": ""} if "query" in body else body, EMPTY
        )


@pytest.mark.parametrize(
    ("path", "fields", "kind", "message"),
    [
        ("/v1/embeddings", {"input": ""}, EMPTY, "text 0 is empty"),
        ("/embed", {"inputs": [[]]}, EMPTY, "text 0 is empty"),
        ("/predict", {"inputs": ["", ""]}, EMPTY, "text 0 is empty"),
        ("/predict", {"inputs": [["a"], []]}, EMPTY, "text 1 is empty"),
        ("/predict", {"inputs": ["a", "b", "c"]}, VALUE, "a list of lists"),
        ("/predict", {"inputs": ["a", ["b"]]}, VALUE, "a list of lists"),
        ("/embed", {"dimensions": 0}, VALUE, "dimensions"),
        ("/embed", {"dimensions": 65}, VALUE, "dimensions"),
        ("/embed", {"truncation_direction": "up"}, VALUE, "truncation_direction"),
        ("/v1/embeddings", {"encoding_format": "int8"}, VALUE, "encoding_format"),
        ("/tokenize", {"prompt_name": "x" * 999}, VALUE, "use one of query, document"),
        ("/v1/rerank", {"rank_fields": ["title"]}, VALUE, "text 1 has no string in its field"),
        ("/tokenize", {"model": "x" * 999}, (404, None), "use embedder, reranker, classifier"),
    ],
)
def test_bad_values(refusal, path, fields, kind, message):
    assert message in refusal(path, GOOD[path] | fields, kind)


@pytest.mark.parametrize("path", [p for p in GOOD if p not in ("/", "/tokenize", "/decode")])
def test_the_wrong_route_for_the_model(refusal, path):
    wrong = "embedder" if path == "/predict" else "classifier"
    assert f"{wrong} cannot" in refusal(path, GOOD[path] | {"model": wrong}, WRONG_MODEL)


def test_a_wrong_path_or_method(server):
    for path in ("/v1/embeddings", "/v2/rerank", "/embed"):
        message_of(server.http.put(path), path, 405)
        assert "no such model" in message_of(server.post(f"/models/other{path}"), path, 404)
    message_of(server.post("/v1/moderations"), "/v1/embeddings", 404)
    message_of(server.http.get("/v1/models/%ED%A0%80%00"), "/v1/embeddings", 404)
    message_of(server.post("/embed_sparse"), "/embed", 404)


@every_route
def test_too_many_inputs(server, path):
    body = with_inputs(path, [[7] if path == "/decode" else "a"] * 16385)
    message = message_of(server.post(path, **body), path, *TOO_LARGE)
    assert "16,385 inputs, and the limit is 16,384" in message


@pytest.mark.parametrize(("path", "count"), [("/embed", 16384), ("/similarity", 16383)])
def test_the_most_inputs(server, path, count):
    assert len(server.post(path, **with_inputs(path, ["a"] * count)).json()) == count


@pytest.mark.parametrize(
    ("path", "items", "message"),
    [
        ("/tokenize", ["." * (2**20 + 1)], "1,048,577 characters"),
        ("/decode", [7] * (2**20 + 1), "1,048,577 ids"),
        ("/embed_all", [[7] * 46] * 11000, "33,792,000 numbers"),
    ],
    ids=["characters", "ids", "numbers"],
)
def test_other_limits(server, path, items, message):
    assert message in message_of(server.post(path, **with_inputs(path, items)), path, *TOO_LARGE)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v2/rerank", "/embed"])
def test_too_large_a_body(server, path):
    body = json.dumps(GOOD[path]).encode().ljust(2**25 + 1)
    for content in (body, iter([body])):  # with a length, and chunked
        reply = server.http.post(path, content=content)
        assert "the limit is 33,554,432" in message_of(reply, path, *TOO_LARGE)


@every_route
@pytest.mark.parametrize("padding", [b"", PADDING], ids=["brief", "padded"])
def test_a_chunked_body(server, path, padding):
    body = json.dumps(GOOD[path] | {"unknown": "猫" * 9}, ensure_ascii=False).encode()
    chunks = [padding, *(body[at : at + 7] for at in range(0, len(body), 7))]
    assert server.http.post(path, content=iter(chunks)).status_code == 200
    message_of(server.http.post(path, content=iter(chunks[:-1])), path, *NOT_JSON)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embed_all", "/v1/rerank", "/predict"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_pitfall_a_million_dots(server, path, side):
    def post(text):
        options = {"truncation_direction": side, "max_tokens_per_doc": None}
        return server.post(path, **with_inputs(path, ["a", text]) | options)

    headers = post("." * 1_000_000).headers
    assert headers["x-truncated"] == "1"
    assert headers["x-compute-tokens"] == post("." * 99).headers["x-compute-tokens"]
    assert "text 1 has too few word breaks" in message_of(post("a" * 1_000_000), path, *VALUE)


def test_a_million_dots_as_a_query(server):
    reply = server.post("/rerank", query="." * 1_000_000, texts=["a"])
    assert "the query has more than 250,000 characters" in message_of(reply, "/rerank", *VALUE)


@pytest.fixture(scope="module")
def poisoned(tiny, tmp_path_factory):
    """Models of 600 tokens, for which "dog" is NaN, and their sound originals."""
    sound = {
        head: tiny("bert", head, max_position_embeddings=600) for head in ("embedder", "reranker")
    }
    arguments = []
    for head, original in sound.items():
        folder = shutil.copytree(original, tmp_path_factory.mktemp("poisoned") / head)
        weights = {k: v.copy() for k, v in load_file(folder / "model.safetensors").items()}
        table = next(weights[name] for name in weights if "word_embeddings" in name)
        table[oracle.tokenizer(original).vocab["dog"]] = float("nan")
        save_file(weights, folder / "model.safetensors")
        arguments += [folder, "--name", head]
    with serving(*arguments) as server:
        yield server, sound


@pytest.mark.parametrize("path", [p for p in GOOD if p not in ("/tokenize", "/decode")])
@pytest.mark.parametrize("before", [2, 700])
def test_pitfall_nan_is_an_error_that_names_its_text(poisoned, path, before):
    body = with_inputs(path, [f"cat {i}" for i in range(before)] + ["the dog", "cat"])
    reply = poisoned[0].post(path, **body | {"model": None})
    message = message_of(reply, path, 422, (424, "Backend"))
    assert message.startswith(f"text {before + (path == '/similarity')} gets NaN")


@pytest.mark.parametrize("base", ["", "/offline"])
def test_nan_fails_no_neighbour(poisoned, base):
    server, sound = poisoned
    texts = [f"the {'dog' if i % 3 == 0 else 'cat'} {i}" for i in range(96)]
    with ThreadPoolExecutor(24) as pool:
        replies = list(pool.map(lambda text: server.post(f"{base}/embed", inputs=text), texts))
    assert [reply.status_code for reply in replies] == [424, 200, 200] * 32
    expected = oracle.mean_vectors(sound["embedder"], [text for text in texts if "cat" in text])
    assert_close([reply.json()[0] for reply in replies if reply.is_success], oracle.unit(expected))


def test_too_many_tokens(poisoned):
    server, _ = poisoned
    reply = server.post("/embed", inputs=["." * 598] * 7000)
    assert "4,200,000 tokens" in message_of(reply, "/embed", *TOO_LARGE)
    reply = server.post("/v2/rerank", query="." * 598, documents=["a"] * 16000)  # a small body
    assert "tokens, and the limit is 4,194,304" in message_of(reply, "/v2/rerank", *TOO_LARGE)
