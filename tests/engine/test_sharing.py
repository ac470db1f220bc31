"""Callers share batches, and each gets its own answer."""

import asyncio

import numpy as np
import pytest

from crosslane.engine.calls import run_batch
from crosslane.errors import InputError, NumericalError, TextError
from crosslane.program import Batch
from tests.engine.test_model import edit_tensor
from tests.engine.watching import (
    BOTH,
    BULK,
    PATIENCE,
    QUERIES,
    assert_close,
    until,
    until_idle,
    until_queued,
)
from tests.tiny_checkpoints import edit_json, make_tokenizer


async def ask_each(model, texts):
    return np.concatenate(await asyncio.gather(*(model.aembed([text]) for text in texts)))


def test_threads_and_event_loops_share_one_batch(deploy, lanes, busy, spawn):
    model = deploy()
    wanted = model.embed(QUERIES[:70])
    with busy(model):
        calls = [spawn(model.embed, [text]) for text in QUERIES[:10]]
        calls += [spawn(asyncio.run, ask_each(model, QUERIES[i : i + 20])) for i in (10, 30, 50)]
        until_queued(model, 70)
    assert_close(np.concatenate([call.result(PATIENCE) for call in calls]), wanted)
    assert lanes.sequences() == [70]


@pytest.mark.parametrize(
    ("device", "plan"),
    [
        *((BOTH, plan) for plan in ("auto", "cpu+gpu", "gpu+cpu")),
        pytest.param("cuda,cpu", "auto", marks=pytest.mark.gpu),
    ],
)
def test_a_crowd_of_every_kind_of_caller(deploy, spawn, device, plan):
    model, texts = deploy(device=device, plan=plan), [*QUERIES[:60], *BULK[:60]]
    wanted = deploy().embed(texts)

    def one_by_one(part):
        return np.concatenate([model.embed([text]) for text in part])

    def on_a_loop(part):
        return asyncio.run(ask_each(model, part))

    random = np.random.default_rng(0)
    orders = [random.integers(len(texts), size=30) for _ in range(9)]
    calls = [
        spawn(caller, [texts[index] for index in order])
        for caller, order in zip([one_by_one, on_a_loop, model.embed] * 3, orders, strict=True)
    ]
    for call, order in zip(calls, orders, strict=True):
        np.testing.assert_allclose(call.result(PATIENCE), wanted[order], atol=1e-3)
    assert model.status().queued_tokens == 0


def test_one_thread_may_run_one_loop_after_another(deploy, busy, spawn):
    model = deploy()

    def abandon_then_ask():
        abandoned = asyncio.new_event_loop()
        with busy(model):
            task = abandoned.create_task(model.aembed(QUERIES[:1]))
            abandoned.run_until_complete(asyncio.sleep(0))
        until_idle(model)  # by now the answer has been posted to a loop that is not running
        vectors = asyncio.run(ask_each(model, QUERIES[:3]))
        late = abandoned.run_until_complete(task)
        abandoned.close()
        return np.concatenate([late, vectors])

    wanted = model.embed([QUERIES[0], *QUERIES[:3]])
    assert_close(spawn(abandon_then_ask).result(PATIENCE), wanted)


@pytest.mark.parametrize("plan", ["cpu", "cpu+gpu", "gpu+cpu"])
def test_duplicates_run_once_within_and_between_calls(deploy, lanes, busy, spawn, plan):
    model = deploy(device=BOTH, plan=plan)
    wanted, orders = model.embed(QUERIES[:3]), [[0, 1, 0], [1], [2, 0]]
    with busy(model):
        calls = [spawn(model.embed, [QUERIES[index] for index in order]) for order in orders]
        until_queued(model, 6)
    for call, order in zip(calls, orders, strict=True):
        assert_close(call.result(PATIENCE), wanted[order])
    assert all(lanes.sequences(device) == [3] for device in plan.split("+"))


def test_duplicates_are_normalized_and_cut_for_each_caller(deploy, busy, spawn):
    model = deploy()
    options = [{"normalize": True}, {"normalize": False}, {"dimensions": 8}]
    wanted = [model.embed_chunks(QUERIES[:1], overlap=0, **each).vectors for each in options]
    with busy(model):
        calls = [spawn(model.embed_chunks, QUERIES[:1], overlap=0, **each) for each in options]
        until_queued(model, 3)
    for call, vectors in zip(calls, wanted, strict=True):
        assert_close(call.result(PATIENCE).vectors, vectors)


def test_merged_callers_own_their_vectors(deploy, lanes, busy, spawn):
    model = deploy()
    with busy(model):
        calls = [spawn(model.embed, [text], normalize=False) for text in QUERIES[:3]]
        until_queued(model, 3)
    assert all(call.result(PATIENCE).flags.owndata for call in calls)
    assert lanes.sequences() == [3]


def test_pairs_that_differ_only_in_token_types_are_not_duplicates(deploy, lanes, busy, spawn):
    model, pairs = deploy("reranker"), [("cat [SEP] dog", ["mat"]), ("cat", ["dog [SEP] mat"])]
    wanted = [model.rerank(*pair, raw=True) for pair in pairs]
    np.testing.assert_array_equal(*(batch.tokens[0] for batch in lanes.ran["cpu"]))
    assert abs(wanted[0] - wanted[1]) > 0.001
    with busy(model):
        calls = [spawn(model.rerank, *pair, raw=True) for pair in pairs]
        until(lambda: model.status().queued_tokens == 14)
    assert_close([call.result(PATIENCE) for call in calls], wanted)
    assert lanes.sequences() == [2]


def test_texts_that_differ_only_in_where_pooling_starts(deploy, editable, busy, spawn):
    folder = editable()
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    model, asks = deploy(folder), [(["the cat sat"], ""), (["sat"], "the cat ")]
    wanted = [model.embed(texts, prefix=prefix) for texts, prefix in asks]
    assert abs(wanted[0] - wanted[1]).max() > 0.001
    with busy(model):
        calls = [spawn(model.embed, texts, prefix=prefix) for texts, prefix in asks]
        until_queued(model, 2)
    assert_close([call.result(PATIENCE) for call in calls], wanted)


def test_a_bad_input_fails_only_its_own_caller(deploy, editable, lanes, busy, spawn):
    folder = editable()
    green = make_tokenizer("bert").convert_tokens_to_ids("green")
    edit_tensor(folder, "embeddings.word_embeddings.weight", green, np.nan)
    model = deploy(folder)
    wanted = model.embed(QUERIES[:2])
    with busy(model):
        before = spawn(model.embed, QUERIES[:1])
        until_queued(model, 1)
        not_finite = spawn(model.embed, [QUERIES[5], "the green cat"])
        with pytest.raises(TextError):
            model.embed(["a", "\ud800"])
        with pytest.raises(InputError, match="999999"):
            run_batch(model._deployment, Batch.of([[999999]]))
        until_queued(model, 3)
        after = spawn(model.embed, QUERIES[1:2])
        until_queued(model, 4)
    assert_close(np.concatenate([before.result(PATIENCE), after.result(PATIENCE)]), wanted)
    assert isinstance(error := not_finite.exception(PATIENCE), NumericalError)
    assert error.index == 1
    assert lanes.sequences() == [4]
