"""The blocking and the async form of each call."""

import asyncio
import inspect
from contextlib import closing
from threading import Event, current_thread

import numpy as np
import pytest

from crosslane import DeadlineError, Model
from crosslane.engine import waiting
from crosslane.engine.packing import Packer
from tests.engine.watching import BULK, PATIENCE, QUERIES, assert_close, until_idle


@pytest.mark.parametrize("name", ["embed", "embed_chunks", "rerank", "rank", "classify"])
def test_the_blocking_form_reads_like_a_method_of_its_own(name):
    blocking, asynchronous = getattr(Model, name), getattr(Model, f"a{name}")
    assert (blocking.__name__, blocking.__qualname__) == (name, f"Model.{name}")
    assert blocking.__doc__
    assert blocking.__doc__ == asynchronous.__doc__
    assert inspect.signature(blocking) == inspect.signature(asynchronous)
    assert "timeout" in inspect.signature(blocking).parameters
    assert inspect.iscoroutinefunction(asynchronous)
    assert not inspect.iscoroutinefunction(blocking)


def test_the_async_forms_give_the_same_answers(deploy):
    embedder, reranker = deploy(), deploy("reranker")
    texts = BULK[:30]

    async def ask():
        return await asyncio.gather(
            embedder.aembed_chunks(texts, overlap=2),
            reranker.arank("the cat", texts, 5, prefilter=embedder, keep=9),
            reranker.aclassify(texts),
        )

    chunks, ranking, labels = asyncio.run(ask())
    assert_close(chunks.vectors, embedder.embed_chunks(texts, overlap=2).vectors)
    wanted = reranker.rank("the cat", texts, 5, prefilter=embedder, keep=9)
    assert_close(ranking.scores, wanted.scores)
    assert labels == [pytest.approx(row, abs=1e-5) for row in reranker.classify(texts)]


@pytest.mark.parametrize("texts", [QUERIES[:1], BULK], ids=["query", "bulk"])
def test_a_blocking_call_works_inside_a_running_loop(deploy, spawn, texts):
    model = deploy()

    async def both():
        task = asyncio.create_task(model.aembed(texts[:1]))
        await asyncio.sleep(0)
        return model.embed(texts)[:1], await task

    assert_close(*spawn(asyncio.run, both()).result(PATIENCE))


@pytest.fixture
def brief(deploy, monkeypatch):
    """An idle model, whose every run counts as brief however slow this machine is."""
    monkeypatch.setattr(waiting, "LONGEST_ON_LOOP", PATIENCE)
    until_idle(model := deploy())
    return model


def test_brief_calls_run_together_on_the_loop_itself(brief, lanes):
    wanted, threads = brief.embed(QUERIES[:5]), []
    lanes.ran.clear()
    lanes.before = lambda *_: threads.append(current_thread())

    async def ask():
        return await asyncio.gather(*(brief.aembed([text]) for text in QUERIES[:5]))

    assert_close(np.concatenate(asyncio.run(ask())), wanted)
    assert (lanes.sequences(), threads) == ([5], [current_thread()])


def test_an_interrupted_run_on_the_loop_costs_no_call_its_answer(brief, lanes):
    wanted = brief.embed(QUERIES[:3])
    lanes.ran.clear()

    def interrupt_once(*_):
        lanes.before = lambda *_: None
        raise KeyboardInterrupt

    lanes.before = interrupt_once
    with closing(asyncio.new_event_loop()) as loop:
        calls = asyncio.gather(*(loop.create_task(brief.aembed([text])) for text in QUERIES[:3]))
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(calls)
        vectors = loop.run_until_complete(asyncio.wait_for(calls, PATIENCE))
    assert_close(np.concatenate(vectors), wanted)
    assert lanes.sequences() == [3]


def test_a_call_cancelled_in_the_turn_it_was_made_strands_no_other(brief):
    async def ask():
        kept, cancelled = (asyncio.create_task(brief.aembed([text])) for text in QUERIES[:2])
        asyncio.get_running_loop().call_soon(cancelled.cancel)
        vectors = await asyncio.wait_for(kept, PATIENCE)
        assert cancelled.cancelled()
        return vectors

    assert_close(asyncio.run(ask()), brief.embed(QUERIES[:1]))


@pytest.mark.parametrize(
    ("texts", "timeout", "longest"),
    [(QUERIES[:1], PATIENCE, PATIENCE), (QUERIES[:1], None, 1e-9), (BULK, None, None)],
    ids=["a deadline", "not brief", "bulk"],
)
def test_the_loop_stays_live_while_a_lane_is_slow(
    deploy, lanes, monkeypatch, texts, timeout, longest
):
    model = deploy()
    if longest:
        monkeypatch.setattr(waiting, "LONGEST_ON_LOOP", longest)

    async def watch():
        model.embed(["a"])  # a blocking call must not leave the thread in that mode
        with lanes.held() as reached:
            task = asyncio.create_task(model.aembed(texts, timeout=timeout))
            assert await asyncio.to_thread(reached.wait, PATIENCE)
            assert not task.done()
        return await task

    assert len(asyncio.run(watch())) == len(texts)


@pytest.mark.parametrize("timeout", [None, 0.2])
def test_the_loop_stays_live_while_a_large_call_is_tokenized(deploy, monkeypatch, timeout):
    model, reached, released, pack_texts = deploy(), Event(), Event(), Packer.pack_texts

    def pack_slowly(packer, texts, **options):
        if len(texts) > 1:
            reached.set()
            assert released.wait(PATIENCE)
        return pack_texts(packer, texts, **options)

    async def watch():
        task = asyncio.create_task(model.aembed(BULK, timeout=timeout))
        try:
            if timeout:
                with pytest.raises(DeadlineError):
                    await task
                return
            assert await asyncio.to_thread(reached.wait, PATIENCE)
            assert len(await model.aembed(["a"])) == 1
        finally:
            released.set()
        assert len(await task) == len(BULK)

    monkeypatch.setattr(Packer, "pack_texts", pack_slowly)
    asyncio.run(watch())
