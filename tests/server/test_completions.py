"""OpenAI's own client, on a real server that has a generator beside an embedder."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

import crosslane
from tests.batches.clients import Client, ids, line
from tests.engine.watching import until
from tests.server.generating import DEVICE, ENDLESS, LONG_CONTEXT, metric
from tests.tiny_decoders import make_tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PROMPT = "the cat sat on"
HELLO = [{"role": "user", "content": "what is under the blue lighthouse?"}]
BODIES = {CHAT: {"messages": HELLO, "max_tokens": 3}, TEXT: {"prompt": PROMPT, "max_tokens": 3}}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of completions
both_routes = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def server(generating):
    return generating


@pytest.fixture(scope="module")
def client(server):
    with Client(server) as client:
        yield client


@pytest.fixture(scope="module")
def model(decoder):
    with crosslane.load(decoder, DEVICE, "fp32", threads=1) as model:
        yield model


def complete(client, prompt=PROMPT, **options):
    options = {"max_tokens": 12, "temperature": 0} | options
    return client.completions.create(model="writer", prompt=prompt, **options)


def chat(client, messages=HELLO, **options):
    options = {"max_completion_tokens": 12, "temperature": 0} | options
    return client.chat.completions.create(model="writer", messages=messages, **options)


def refusal(server, path, status=400, **fields):
    reply = server.post(path, **BODIES.get(path, {}) | fields)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    return reply.json()["error"]


def test_a_completion_is_what_the_library_generates(client, model):
    expected, reply = model.generate(PROMPT, 12), complete(client)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (reply.object, reply.model, choice.logprobs) == ("text_completion", "writer", None)
    usage, counts = reply.usage, (expected.prompt_tokens, len(expected.token_ids))
    assert (usage.prompt_tokens, usage.completion_tokens) == counts
    assert usage.total_tokens == sum(counts)


def test_a_chat_is_too_whatever_the_form_of_its_messages(client, model):
    expected = model.generate([{"role": "system", "content": "yes"}, *HELLO], 12)
    parts = [{"type": "text", "text": text} for text in ("what is under", " the blue lighthouse?")]
    reply = chat(
        client, [{"role": "developer", "content": "yes"}, {"role": "user", "content": parts}]
    )
    message = reply.choices[0].message
    assert (reply.object, message.role) == ("chat.completion", "assistant")
    assert (message.content, reply.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert chat(client, [*HELLO, message.model_dump(), *HELLO]).choices  # with all of its nulls


def test_an_answer_that_the_client_has_parsed_can_be_sent_back(client):
    answer = {"role": "assistant", "content": '{"ok": true}'}
    parsed = chat(client, [*HELLO, answer | {"parsed": {"ok": True}}, *HELLO])
    assert parsed.choices == chat(client, [*HELLO, answer, *HELLO]).choices


def test_the_defaults_are_openais(client, model):
    reply = client.completions.create(model="any", prompt=PROMPT, seed=5)
    assert reply.choices[0].text == model.generate(PROMPT, 16, 1.0, seed=5).text


def test_every_option_reaches_the_sampler(client, model):
    ours = {"top_k": 30, "repetition_penalty": 1.4}
    theirs = {"top_p": 0.8, "presence_penalty": -1.5, "frequency_penalty": 0.7, "seed": -3}
    reply = complete(client, temperature=1.3, max_tokens=24, extra_body=ours, **theirs)
    assert reply.choices[0].text == model.generate(PROMPT, 24, 1.3, **ours, **theirs).text


def test_choices_come_by_prompt_and_each_has_its_own_seed(client, model):
    prompts = [PROMPT, "the dog runs"]
    reply = complete(client, prompts, n=2, seed=7, temperature=1)
    expected = [model.generate(p, 12, 1, seed=seed) for p in prompts for seed in (7, 8)]
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(e.text for e in expected))
    assert reply.usage.prompt_tokens == sum(each.prompt_tokens for each in expected[::2])
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_token_ids_are_taken_as_they_are(server, client):
    (tokens,) = server.post("/tokenize", model="writer", inputs=PROMPT).json()
    own = [token["id"] for token in tokens]
    assert [token["special"] for token in tokens[:2]] == [True, False]
    assert server.post("/decode", model="writer", ids=own).json() == [PROMPT]
    text = complete(client).choices[0].text
    assert complete(client, own).choices[0].text == text
    assert [choice.text for choice in complete(client, [own, own]).choices] == [text] * 2


def test_a_stop_string_ends_it_streamed_or_not(client):
    text = complete(client, max_tokens=24).choices[0].text
    stop = next(pair for pair in (text[at : at + 2] for at in range(4, 99)) if "\ufffd" not in pair)
    (choice,) = complete(client, max_tokens=24, stop=["nowhere", stop]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    chunks = complete(client, max_tokens=24, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_logprobs(client, model):
    expected = model.generate(HELLO, 12, logprobs=3)
    tokens = chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    found = [[token.logprob, *(top.logprob for top in token.top_logprobs)] for token in tokens]
    wanted = [[each.logprob, *(top for _, top in each.top)] for each in expected.logprobs]
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert (
        b"".join(bytes(token.bytes or ()) for token in tokens).decode(errors="replace")
        == expected.text
    )
    assert chat(client, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []

    expected, given = model.generate(PROMPT, 12, logprobs=2), complete(client, logprobs=2)
    logprobs = given.choices[0].logprobs
    wanted = [each.logprob for each in expected.logprobs]
    np.testing.assert_allclose(logprobs.token_logprobs, wanted, atol=1e-3)
    assert [next(iter(top)) for top in logprobs.top_logprobs] == logprobs.tokens
    streamed = [chunk.choices[0].logprobs for chunk in complete(client, logprobs=2, stream=True)]
    assert [at for each in streamed for at in each.text_offset] == logprobs.text_offset


def test_a_large_request_and_its_large_reply_go_through_helpers(client):
    reply = chat(client, n=8, logprobs=True, top_logprobs=20, user="u" * 20_000)
    assert {len(c.logprobs.content[0].top_logprobs) for c in reply.choices} == {20}
    assert [c.message.content for c in reply.choices] == [
        chat(client).choices[0].message.content
    ] * 8


def test_a_streamed_chat_joins_up_to_the_whole(client):
    options = {"n": 3, "seed": 1, "temperature": 1, "logprobs": True}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage) == ([], whole.usage)
    heads = {(chunk.id, chunk.object, chunk.usage) for chunk in chunks}
    assert heads == {(last.id, "chat.completion.chunk", None)}
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        tokens = [token.token for each in own for token in each.logprobs.content]
        assert tokens == [token.token for token in choice.logprobs.content]


@pytest.mark.parametrize("logprobs", [False, True])
def test_the_clients_own_helper_joins_up_the_choices_whichever_speaks_first(client, logprobs):
    options = {"n": 3, "seed": 1, "temperature": 1, "logprobs": logprobs, "max_tokens": 12}
    options |= {"model": "writer", "messages": HELLO}
    whole = client.chat.completions.create(**options)
    held_back = whole.choices[0].message.content + "never"
    with client.chat.completions.stream(**options, stop=held_back) as stream:
        joined = stream.until_done().current_completion_snapshot
    for found, expected in zip(joined.choices, whole.choices, strict=True):
        assert (found.index, found.message.content) == (expected.index, expected.message.content)
        if logprobs:
            assert len(found.logprobs.content) == len(expected.logprobs.content)


@both_routes
def test_a_stream_on_the_wire(server, path):
    reply = server.post(path, **BODIES[path], stream=True)
    assert reply.headers["content-type"] == "text/event-stream"
    *events, done, nothing = reply.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert events
    assert not any("usage" in json.loads(event.removeprefix("data: ")) for event in events)


def test_response_format(client):
    kinds = {"ok": {"type": "boolean"}, "colour": {"enum": ["green", "blue"]}}
    schema = {"properties": kinds, "required": [*kinds], "additionalProperties": False}
    wrapped = {"name": "answer", "strict": True, "schema": schema | {"type": "object"}}
    format_ = {"type": "json_schema", "json_schema": wrapped}
    (choice,) = chat(client, response_format=format_, max_completion_tokens=400).choices
    assert (choice.finish_reason, [*json.loads(choice.message.content)]) == ("stop", [*kinds])
    (choice,) = chat(client, response_format={"type": "json_object"}).choices
    assert choice.message.content.lstrip().startswith("{")


@pytest.mark.parametrize(
    ("base", "fields", "priority"),
    [
        ("", {}, "online"),
        ("", {"user": "u" * 20_000}, "online"),
        ("/offline", {}, "offline"),
        ("/models/writer/offline", {"stream": True}, "offline"),
        ("", {"service_tier": "flex"}, "offline"),
        ("", {"priority": 1}, "offline"),
        ("/offline", {"priority": 0}, "online"),
    ],
)
@both_routes
def test_priority(server, path, base, fields, priority):
    reply = server.post(base + path, **BODIES[path], **fields)
    assert (reply.status_code, reply.headers["x-priority"]) == (200, priority)


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"audio": {"voice": "x"}}, "audio"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [*HELLO, {"role": "tool", "content": "1"}]}, "messages[1].role"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [1]}]}, "messages[0].tool_calls"),
        (CHAT, {"stream_options": {"each": True}}, "stream_options.each"),
        (TEXT, {"logit_bias": {"5": 1}}, "logit_bias"),
        (TEXT, {"suffix": "."}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"echo": True}, "echo"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, path, fields, param):
    error = refusal(server, path, **fields)
    assert (error["code"], error["param"]) == ("unsupported_parameter", param)
    assert error["message"].startswith(param)


@both_routes
def test_unless_it_asks_for_nothing(server, path):
    idle = {"tools": [], "tool_choice": "none", "logit_bias": {}, "best_of": 1, "echo": False}
    idle |= {"suffix": None, "new": None, "top_k": -1, "stop": [], "user": "me"}
    assert server.post(path, **BODIES[path], **idle).status_code == 200


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (TEXT, {"prompt": ""}, "is empty"),
        (TEXT, {"prompt": []}, "is empty"),
        (TEXT, {"prompt": ["a", []]}, "prompt 1: the prompt is empty"),
        (TEXT, {"prompt": [999_999]}, "token id 999999"),
        (TEXT, {"prompt": [1, "a"]}, "mix"),
        (TEXT, {"n": 129}, "$.n"),
        (TEXT, {"max_tokens": 0}, "$.max_tokens"),
        (TEXT, {"temperature": -1}, "$.temperature"),
        (TEXT, {"logprobs": 21}, "$.logprobs"),
        (TEXT, {"stop": ["a"] * 65}, "$.stop"),
        (TEXT, {"stop": "a" * 1001}, "1,000 characters"),
        (CHAT, {"messages": []}, "is empty"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "has no json_schema.schema"),
        (CHAT, with_schema({"description": "a" * 2**16}), "the limit is 65,536"),
        (CHAT, with_schema(json.loads('{"items":' * 200 + "{}" + "}" * 200)), "64 levels"),
        (CHAT, with_schema({"type": "unicorn"}), "json_schema is not supported"),
        (CHAT, with_schema({"type": "unicorn"}) | {"stream": True}, "json_schema is not supported"),
    ],
)
def test_bad_input(server, path, fields, words):
    reply = server.http.post(path, content=json.dumps(BODIES[path] | fields))
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


def test_too_many_choices(server):
    assert "130 choices" in refusal(server, TEXT, 413, prompt=["a", "b"], n=65)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context(client, stream):
    for call, prompt in (
        (complete, [5] * (LONG_CONTEXT + 1)),
        (complete, "." * 3_000_000),
        (chat, [{"role": "user", "content": "7" * LONG_CONTEXT}]),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            call(client, prompt, stream=stream, extra_body={"priority": 0})
        assert caught.value.code == "context_length_exceeded"


def test_the_wrong_route_for_a_model(server):
    for path in BODIES:
        error = refusal(server, path, model="embedder")
        assert error["message"] == "embedder cannot generate: it embeds; use writer"
    error = refusal(server, "/v1/embeddings", model="writer", input="a")
    assert (error["code"], "/v1/chat/completions" in error["message"]) == ("wrong_model", True)
    for path in ("/embed", "/predict", "/"):
        assert server.post(f"/models/writer{path}".removesuffix("/"), inputs="a").status_code == 424
    assert server.post("/", inputs="a").status_code == 200


@pytest.mark.parametrize("base", ["", "/offline"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, base, stream):
    left = metric(server, "requests_total", status="499")
    body = json.dumps(ENDLESS | {"n": 2, "stream": stream}).encode()
    head = f"POST {base}{TEXT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(head.encode() + body)
        until(lambda: metric(server, "cache_pages_held") >= 2)
        assert server.post("/embed", inputs="a query passes").status_code == 200
    until(lambda: metric(server, "requests_total", status="499") == left + 1)
    until(lambda: metric(server, "cache_pages_held") == 0)
    assert metric(server, "requests_in_progress") == 0


def test_choices_in_progress_have_a_limit_at_each_priority(server, client):
    with complete(client, **ENDLESS, n=20, stream=True, extra_body={"priority": 1}):
        assert refusal(server, TEXT, 429, priority=1)["code"] == "overloaded"
        assert server.post(TEXT, **BODIES[TEXT]).status_code == 200
        (job,) = server.http.get("/status.json").json()["jobs"]
        assert (job["stage"], job["generated"] > 0) == ("generating", True)
    until(lambda: server.post(TEXT, **BODIES[TEXT], priority=1).status_code == 200)


def test_requests_at_once_get_their_own_answers(client, model):
    prompts = [f"the cat {index} sat" for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda prompt: complete(client, prompt).choices[0].text, prompts))
    assert texts == [model.generate(prompt, 12).text for prompt in prompts]


def test_it_is_listed_counted_and_logged_with_no_text(server, client):
    assert [each.id for each in client.models.list()] == ["embedder", "writer"]
    info = server.http.get("/models/writer/info").json()
    assert info["model_type"] == {"generator": {"vocabulary": make_tokenizer().get_vocab_size()}}
    assert info["max_input_length"] == LONG_CONTEXT
    assert server.http.get("/health").status_code == 200

    before = metric(server, "generated_tokens_total", model="writer")
    reply = server.post(TEXT, prompt="a secret", stop="a secret", max_tokens=5, temperature=0)
    entry, usage = (
        server.until_logged("request", id=reply.headers["x-request-id"]),
        reply.json()["usage"],
    )
    assert (entry["route"], entry["model"], entry["lane"]) == (TEXT, "writer", DEVICE)
    assert (entry["tokens"], entry["generated"]) == (usage["prompt_tokens"], 5)
    assert metric(server, "generated_tokens_total", model="writer") == before + 5
    status = server.http.get("/status.json").json()
    assert (status["state"], status["models"][1]["tokens"] > 5) == ("ready", True)
    assert "secret" not in server.log_text()
    assert not [each for each in server.events() if each["level"] == "error"]


def test_a_batch_of_chats(client, model):
    chats = [[{"role": "user", "content": f"the cat {index}"}] for index in range(40)]
    options = {"max_tokens": 4, "temperature": 0}
    lines = [line(f"id-{at}", CHAT, messages=each, **options) for at, each in enumerate(chats)]
    lines[3:3] = [
        line("streamed", CHAT, messages=HELLO, stream=True),
        line("schema", CHAT, messages=HELLO, **with_schema({"type": "unicorn"})),
        line("long", CHAT, messages=[{"role": "user", "content": "7" * LONG_CONTEXT}]),
        line("embedder", CHAT, messages=HELLO, model="embedder"),
    ]
    steps = metric(client.server, "batches_total", model="writer", priority="offline")
    output, errors = client.results(client.begin(lines, CHAT))
    steps = metric(client.server, "batches_total", model="writer", priority="offline") - steps
    assert 0 < steps < 40 * 4  # so lines shared steps
    assert ids(output) == [f"id-{at}" for at in range(40)]
    texts = [each["response"]["body"]["choices"][0]["message"]["content"] for each in output]
    assert texts[::7] == [model.generate(each, 4).text for each in chats[::7]]
    assert {each["custom_id"]: each["error"]["code"] for each in errors} == {
        "streamed": "unsupported_parameter",
        "schema": "invalid_value",
        "long": "context_length_exceeded",
        "embedder": "wrong_model",
    }


def test_a_batch_of_completions_and_one_that_is_cancelled(server, client):
    body = {"prompt": [PROMPT, "the dog"], "n": 2, "seed": 1, "max_tokens": 5}
    (result,), _ = client.results(client.begin([line("a", TEXT, **body)], TEXT))
    direct = server.post(TEXT, **body).json()
    assert all(result["response"]["body"][key] == direct[key] for key in ("choices", "usage"))

    batch = client.begin([line(name, TEXT, **ENDLESS) for name in "ab"], TEXT)
    until(lambda: metric(server, "cache_pages_held") >= 2)
    client.batches.cancel(batch.id)
    output, errors = client.results(batch)
    assert (output, [each["error"]["code"] for each in errors]) == ([], ["batch_cancelled"] * 2)
    until(lambda: metric(server, "cache_pages_held") == 0)
