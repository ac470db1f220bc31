"""Calls that time out, are cancelled or are refused leave no work behind."""

import asyncio
from threading import Event

import pytest

import crosslane
from crosslane import DeadlineError, OverloadError
from crosslane.engine import feeding
from crosslane.engine.packing import Packer
from crosslane.errors import InputError, TextError
from tests.engine.watching import (
    BULK,
    PATIENCE,
    QUERIES,
    QUERY_TOKENS,
    assert_close,
    until,
    until_idle,
    until_queued,
)

sizes = pytest.mark.parametrize("texts", [QUERIES[:2], BULK], ids=["query", "bulk"])


@pytest.fixture(params=["blocking", "async"])
def embed(request):
    if request.param == "blocking":
        return crosslane.Model.embed
    return lambda model, texts, **options: asyncio.run(model.aembed(texts, **options))


def assert_nothing_else_ran(model, lanes):
    """But for one batch, which is sent now to flush the queue."""
    model.embed(["a"], timeout=PATIENCE)
    until_idle(model)
    assert (lanes.sequences(), model.status().queued_tokens) == ([1], 0)


@sizes
@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_timeout_drops_what_is_queued(deploy, lanes, busy, embed, texts, timeout):
    model, usage = deploy(), crosslane.Usage()
    with busy(model):
        with pytest.raises(DeadlineError, match="timeout") as caught:
            embed(model, texts, timeout=timeout, usage=usage)
        assert model.status().queued_tokens == 0
    assert isinstance(caught.value, TimeoutError)
    assert usage == crosslane.Usage()
    assert_nothing_else_ran(model, lanes)


def test_a_timeout_ends_a_call_whose_batch_is_running(deploy, lanes, embed):
    model = deploy()
    wanted = model.embed(QUERIES[1:2])
    with lanes.held(), pytest.raises(DeadlineError):
        embed(model, QUERIES[:1], timeout=0.05)
    assert_close(embed(model, QUERIES[1:2]), wanted)


@pytest.mark.parametrize("timeout", [PATIENCE, 1e300, float("inf")])
def test_a_timeout_that_is_not_reached(deploy, embed, timeout):
    model = deploy()
    assert_close(embed(model, BULK[:20], timeout=timeout), model.embed(BULK[:20]))


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_faulty_timeout(deploy, timeout):
    with pytest.raises(InputError, match="timeout must be"):
        deploy().embed(["a"], timeout=timeout)


@sizes
def test_cancelling_drops_what_is_queued(deploy, lanes, busy, texts):
    model = deploy()

    async def cancel():
        task = asyncio.create_task(model.aembed(texts))
        await asyncio.to_thread(until, lambda: model.status().queued_tokens)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with busy(model):
        asyncio.run(cancel())
        assert model.status().queued_tokens == 0
    assert_nothing_else_ran(model, lanes)


def test_cancelling_spares_the_others_in_a_running_batch(deploy, lanes, busy):
    model, reached, released = deploy(), Event(), Event()
    wanted = model.embed(QUERIES[:3])

    async def cancel_the_middle_one():
        with busy(model):
            tasks = [asyncio.create_task(model.aembed([text])) for text in QUERIES[:3]]
            await asyncio.to_thread(until_queued, model, 3)
            lanes.before = lambda *_: (reached.set(), released.wait(PATIENCE))
        assert reached.wait(PATIENCE)
        tasks[1].cancel()
        await asyncio.wait(tasks[1:2])
        released.set()
        return [(await asyncio.wait_for(task, PATIENCE))[0] for task in tasks[::2]]

    assert_close(asyncio.run(cancel_the_middle_one()), wanted[::2])
    assert lanes.sequences() == [3]


def test_a_bad_text_late_in_a_call_drops_its_earlier_work(deploy, lanes, busy, monkeypatch):
    monkeypatch.setattr(feeding, "_slice_stops", lambda texts, *_: [len(texts) - 1, len(texts)])
    model = deploy()
    with busy(model), pytest.raises(TextError):
        model.embed([*BULK * 10, "\ud800"])
    assert_nothing_else_ran(model, lanes)


@sizes
def test_a_full_queue_refuses_calls_until_it_drains(
    deploy, lanes, busy, spawn, embed, texts, monkeypatch
):
    model = deploy(max_queue=3 * QUERY_TOKENS)
    with busy(model):
        admitted = [spawn(model.embed, [text]) for text in QUERIES[:3]]
        until_queued(model, 3)
        with monkeypatch.context() as patch:
            if texts is BULK:  # it is refused before the cost of tokenizing it
                patch.setattr(Packer, "pack_texts", lambda *_, **__: pytest.fail("it was read"))
            with pytest.raises(OverloadError, match=r"15 tokens are waiting.*max_queue"):
                embed(model, texts)
    assert all(len(call.result(PATIENCE)) == 1 for call in admitted)
    assert lanes.sequences() == [3]
    assert len(embed(model, texts)) == len(texts)


def test_an_admitted_call_is_never_refused_midway(deploy, lanes, busy, spawn, embed, monkeypatch):
    monkeypatch.setattr(feeding, "_slice_stops", lambda texts, *_: [500, 1000, len(texts)])
    model, texts = deploy(max_queue=1), BULK[:20] * 60
    first_slice = 500 * 47
    with busy(model):
        call = spawn(embed, model, texts)
        until(lambda: model.status().queued_tokens > first_slice or call.done())
        assert not call.done()
        with pytest.raises(OverloadError):
            model.embed(["a"])
    assert_close(call.result(PATIENCE)[-20:], model.embed(BULK[:20]))


@pytest.mark.parametrize("max_queue", [0, 1.5, None])
def test_a_faulty_max_queue(deploy, max_queue):
    with pytest.raises(InputError, match="max_queue"):
        deploy(max_queue=max_queue)
