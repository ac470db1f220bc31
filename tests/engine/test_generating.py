"""What a Model generates, and that neither the cache nor its neighbours change it."""

import asyncio
import inspect
import json
import time
from dataclasses import replace
from threading import Event, current_thread

import numpy as np
import pytest

import crosslane
from crosslane.engine import waiting
from crosslane.errors import InputError
from tests.engine.decoding import policy, prompt, until_pages_are_free
from tests.engine.watching import PATIENCE, until
from tests.tiny_decoders import CONTEXT, expected_logits

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
CHAT = [{"role": "user", "content": "what is under the blue lighthouse?"}]


def assert_same(actual, expected):
    assert (actual.token_ids, actual.text) == (expected.token_ids, expected.text)
    scores = ([each.logprob for each in one.logprobs] for one in (actual, expected))
    np.testing.assert_allclose(*scores, atol=2e-4)


def together(model, prompts, *args, **options):
    async def ask():
        return await asyncio.gather(*(model.agenerate(each, *args, **options) for each in prompts))

    return asyncio.run(asyncio.wait_for(ask(), PATIENCE))


@pytest.mark.parametrize("device", ["cpu", "reference", GPU])
def test_tokens_from_the_cache_are_those_of_a_whole_pass(decoder, decoder_folder, device):
    model, ids = decoder(device), prompt(40)
    made = model.generate(ids, 60, logprobs=0)
    logits = expected_logits(decoder_folder, ids + made.token_ids[:-1]).astype(np.float64)
    assert made.token_ids == logits[39:].argmax(axis=1).tolist()
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    wanted = logits[np.arange(99), ids[1:] + made.token_ids]
    np.testing.assert_allclose([each.logprob for each in made.logprobs], wanted[39:], atol=2e-4)
    for priority in ("online", "offline"):  # with all of its prefix there to be reused
        scores = model.logprobs(ids + made.token_ids, priority=priority)
        assert scores.dtype == np.float32
        np.testing.assert_allclose(scores, wanted, atol=2e-4)
    assert (made.finish_reason, made.prompt_tokens) == ("length", 40)


def test_a_long_text_is_scored_a_few_picks_at_a_time(decoder, lanes):
    model = decoder()
    wanted = model.logprobs(prompt(CONTEXT))
    lane = policy(model)._lanes[False]
    lane.budget = replace(lane.budget, picks=7)
    lanes.ran.clear()
    np.testing.assert_allclose(model.logprobs(prompt(CONTEXT)), wanted, atol=2e-4)
    assert max(len(step.picks) for step in lanes.ran["cpu"]) == 7
    assert (wanted.shape, model.logprobs([5]).shape) == ((CONTEXT - 1,), (0,))


def test_a_prefix_is_computed_once(decoder, lanes):
    model, start = decoder(), prompt(70)
    wanted = decoder().generate([*start, 9], 5, logprobs=0)
    model.generate([*start, 8], 1, priority="offline")
    until_pages_are_free(model)
    lanes.ran.clear()
    assert_same(model.generate([*start, 9], 5, logprobs=0), wanted)
    assert [step.token_count for step in lanes.ran["cpu"]] == [7, 1, 1, 1, 1]


@pytest.mark.parametrize("priority", ["online", "offline"])
def test_sequences_that_share_steps_and_evict_each_other_get_what_they_get_alone(
    decoder, lanes, priority
):
    prompts = [prompt(5 + 9 * seed, seed) for seed in range(9)]
    options = {"temperature": 0.8, "seed": 3, "presence_penalty": 0.5, "logprobs": 0}
    roomy, cramped = decoder(), decoder(pages=32)
    alone = [roomy.generate(each, 150, **options) for each in prompts]
    for model in (roomy, cramped):
        lanes.ran.clear()
        made = together(model, prompts, 150, **options, priority=priority)
        for pair in zip(made, alone, strict=True):
            assert_same(*pair)
        assert max(lanes.sequences()) > 4
        assert (policy(model).evictions > 0) == (model is cramped)
        until_pages_are_free(model)


@pytest.mark.parametrize("device", ["cpu", "reference", GPU])
def test_a_sequence_is_evicted_while_the_gate_holds_its_step(decoder, lanes, spawn, device):
    model, roomy = decoder(device, pages=32), decoder()
    bulk, query = [prompt(195, 1), *(prompt(165, seed) for seed in (2, 3, 4))], prompt(250, 9)
    wanted = [roomy.generate(each, 25, logprobs=0) for each in bulk]
    answers = [roomy.generate(each, 3, logprobs=0) for each in (query, query[:20])]
    page, raised, released = model._generator.backends[0].gate.page, Event(), Event()

    def hold():
        """Each lease begins before the last one ends."""
        ticket = page.raise_(time.monotonic())
        raised.set()
        while not released.wait(0.005):
            ticket, last = page.raise_(time.monotonic()), ticket
            page.lower(last, 0.0, 0.0)
        page.lower(ticket, 0.0, 0.0)

    def suspend(_device, step):
        until(lambda: len(model._generator.loops._loops[True].jobs) == 4 or raised.is_set())
        if step.sequence_count == step.token_count == 4 and not raised.is_set():
            spawn(hold)
            assert raised.wait(PATIENCE)

    def stay_in_flight():
        """Even if the machine is so busy that a lease runs out."""
        if raised.is_set() and current_thread().name.endswith("offline"):
            assert released.wait(PATIENCE)

    lanes.before, lanes.after = suspend, stay_in_flight
    try:
        jobs = spawn(together, model, bulk, 25, logprobs=0, priority="offline")
        assert raised.wait(PATIENCE)
        assert_same(model.generate(query[:20], 3, logprobs=0), answers[1])  # from the reserve
        asked = spawn(model.generate, query, 3, logprobs=0)
        until(lambda: policy(model).evictions)
        assert (policy(model).pages.available, asked.done(), jobs.done()) == (7, False, False)
    finally:
        released.set()
    for pair in zip(
        [asked.result(PATIENCE), *jobs.result(PATIENCE)], answers[:1] + wanted, strict=True
    ):
        assert_same(*pair)
    until_pages_are_free(model)


@pytest.mark.parametrize(
    "split",
    [
        {"device": "reference", "gpu_layers": 1},
        {"device": "cpu,reference", "shares": [1, 1]},
        {"device": "reference,cpu", "shares": (1, 2.5)},
        pytest.param({"device": "cuda", "gpu_layers": 1}, marks=pytest.mark.gpu),
        pytest.param({"device": "cuda,cpu", "shares": [1, 1]}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("priority", ["online", "offline"])
def test_a_split_model_gives_what_a_whole_one_does(decoder, lanes, split, priority):
    whole, prompts = decoder(), [prompt(250, 1), prompt(3, 2), prompt(40, 3)]
    wanted, scores = together(whole, prompts, 6, logprobs=0), whole.logprobs(prompts[2])
    model = decoder(**split)
    lanes.ran.clear()
    made = together(model, prompts, 6, logprobs=0, priority=priority)
    for pair in zip(made, wanted, strict=True):
        assert_same(*pair)
    np.testing.assert_allclose(model.logprobs(prompts[2], priority=priority), scores, atol=2e-4)
    assert set(lanes.ran) == {"cpu", "gpu"}
    other = "cuda:0" if "cuda" in split["device"] else "reference"
    assert {lane.device for lane in model.status().lanes} == {"cpu", other}


@pytest.mark.parametrize("device", ["reference", GPU])
def test_a_layer_split_works_at_each_devices_own_precision(decoder, decoder_folder, device):
    """That is bf16 on a GPU and on AMX."""
    ids = prompt(90)
    with crosslane.load(decoder_folder, device, gpu_layers=1) as model:
        errors = model.logprobs(ids) - decoder().logprobs(ids)
    assert np.abs(errors).mean() < 0.1


def test_the_pieces_of_a_stream_make_up_the_whole(decoder):
    model, options = decoder(), {"temperature": 1, "seed": 1, "logprobs": 2}
    whole = model.generate(CHAT, 40, **options)

    async def read():
        return [piece async for piece in model.astream(CHAT, 40, **options)]

    for pieces in (list(model.stream(CHAT, 40, **options)), asyncio.run(read())):
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [id_ for piece in pieces for id_ in piece.token_ids] == whole.token_ids
        assert sum(len(piece.logprobs) for piece in pieces) == 40
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert {piece.prompt_tokens for piece in pieces} == {whole.prompt_tokens}


def test_a_caller_that_does_not_stream_is_woken_once(decoder, monkeypatch):
    waits, until_settled = [], waiting.until_settled
    monkeypatch.setattr(waiting, "until_settled", lambda job: waits.append(0) or until_settled(job))
    assert len(decoder().generate("the cat", 100).token_ids) == 100
    assert len(waits) <= 1


def test_what_ends_a_generation(decoder):
    model = decoder()
    free = model.generate("the cat", 30)
    word = next(letter for letter in free.text[3:] if letter.isascii())
    cut = model.generate("the cat", 30, stop=word)
    assert (cut.text, cut.finish_reason) == (free.text[: free.text.index(word)], "stop")

    for length, max_tokens in ((CONTEXT - 5, None), (CONTEXT - 1, 64), (CONTEXT, 64)):
        made = model.generate(prompt(length), max_tokens)
        assert (len(made.token_ids), made.finish_reason) == (CONTEXT - length, "length")
    with pytest.raises(InputError, match="257 tokens, and the model's context holds 256"):
        model.generate(prompt(CONTEXT + 1))

    generator, last = model._generator, free.token_ids[5]
    generator.dialect = replace(generator.dialect, stop_ids=frozenset([last]))
    ended = model.generate("the cat", 30)
    assert ended.token_ids == free.token_ids[: free.token_ids.index(last) + 1]
    assert ended.finish_reason == "stop"


def test_output_is_held_to_a_schema(decoder_folder):
    fields = {"ok": {"type": "boolean"}, "colour": {"enum": ["blue", "green"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    with crosslane.load(decoder_folder, "cpu", threads=1) as model:
        made = model.generate(CHAT, None, 1, seed=0, json_schema=schema | {"type": "object"})
        assert (list(json.loads(made.text)), made.finish_reason) == ([*fields], "stop")
        with pytest.raises(InputError, match="schema"):
            model.generate(CHAT, json_schema={"type": "nonsense"})


def test_usage_status_and_the_trace_count_the_work(decoder, decoder_folder, tmp_path):
    model, usage = decoder(), crosslane.Usage()
    with crosslane.trace(tmp_path / "trace.json"):
        model.generate(prompt(10), 4, usage=usage)
    list(model.stream(prompt(10), 3, usage=usage, priority="offline"))
    assert usage == crosslane.Usage(tokens=27)
    status = model.status()
    assert (status.batches, status.queued_tokens) == ({"cpu": 4, "cpu offline": 3}, 0)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [e["args"]["tokens"] for e in events if e["name"] == "compute on cpu"] == [10, 1, 1, 1]
    assert repr(model) == f"<crosslane.Model {decoder_folder} on cpu in fp32>"
    assert isinstance(model, crosslane.Model)
    assert (model.max_length, model.dimensions, model.labels, model.prompts) == (256, None, (), {})


def test_every_form_takes_the_same_arguments():
    forms = [
        getattr(crosslane.Model, name) for name in ("generate", "agenerate", "stream", "astream")
    ]
    assert [form.__name__ for form in forms] == ["generate", "agenerate", "stream", "astream"]
    first, *others = (inspect.signature(form).parameters for form in forms)
    assert all(each == first for each in others)


def test_a_model_refuses_what_another_kind_does(decoder, deploy):
    generator, embedder, reranker = decoder(), deploy(), deploy("reranker")
    for call in (generator.embed, generator.embed_chunks, generator.classify):
        with pytest.raises(InputError, match="it is a text generator"):
            call(["a"])
    for call in (generator.rerank, generator.rank):
        with pytest.raises(InputError, match="cannot rerank: it is a text generator"):
            call("a", ["b"])
    with pytest.raises(InputError, match="cannot prefilter"):
        reranker.rerank("a", ["b"], prefilter=generator)
    for call in (embedder.generate, embedder.stream, embedder.logprobs):
        with pytest.raises(InputError, match="it is not a text generator"):
            call("a")


@pytest.mark.parametrize(
    "bad", [{"max_tokens": 0}, {"usage": 3}, {"timeout": -1}, {"priority": "soon"}], ids=str
)
def test_a_bad_option_is_refused_by_name(decoder, bad):
    model = decoder()
    for call in (model.generate, model.stream, model.astream):
        with pytest.raises(InputError, match=next(iter(bad))):
            call("a", **bad)


@pytest.mark.hub
def test_smollm2_in_fp32_gives_the_tokens_of_transformers(hub_model):
    import torch
    import transformers

    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    asked = [
        (chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]),
        ("The capital of France is", tokenizer("The capital of France is")["input_ids"]),
    ]
    with crosslane.load(name, "cpu", "fp32") as model, torch.no_grad():
        for given, ids in asked:
            (whole,) = oracle.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)
            made = model.generate(given, 40)
            assert (made.prompt_tokens, made.token_ids) == (len(ids), whole[len(ids) :].tolist())
            assert made.text == tokenizer.decode(made.token_ids, skip_special_tokens=True)
            rows = oracle(whole[None, :-1]).logits[0].log_softmax(1)
            wanted = rows[torch.arange(len(rows)), whole[1:]].numpy()
            np.testing.assert_allclose(model.logprobs(whole.tolist()), wanted, atol=1e-3)
