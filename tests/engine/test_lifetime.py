"""Closing a model, dropping it, and taking it into a forked child."""

import asyncio
import gc
import multiprocessing
import weakref
from contextlib import nullcontext

import pytest

import crosslane
from tests.engine.watching import (
    BOTH,
    BULK,
    PATIENCE,
    QUERIES,
    QUICK,
    assert_close,
    until,
    until_queued,
)


@pytest.mark.parametrize("plan", ["cpu", "cpu+gpu"])
def test_closing_fails_the_queued_calls_and_no_other_models(deploy, busy, spawn, plan):
    model, other = deploy(device=BOTH, plan=plan), deploy()
    wanted = other.embed(QUERIES[:1])
    with busy(model):
        calls = [spawn(model.embed, QUERIES[:60]), spawn(asyncio.run, model.aembed(QUERIES[:1]))]
        spared = spawn(other.embed, QUERIES[:1])
        until_queued(model, 61)
        until_queued(other, 1)
        model.close()
    for call in calls:
        with pytest.raises(crosslane.CrosslaneError, match="is closed"):
            call.result(PATIENCE)
    assert_close(spared.result(PATIENCE), wanted)
    assert (model.status().degraded, model.status().queued_tokens) == (False, 0)


@pytest.mark.usefixtures("brief_calibration")
@pytest.mark.parametrize(
    ("plan", "broken"), [("auto", ()), ("gpu+cpu", ()), ("gpu", ("gpu",))], ids=str
)
def test_a_model_that_is_dropped_without_closing_is_freed(tiny, lanes, caplog, plan, broken):
    caplog.set_level("ERROR", "crosslane")  # a captured warning would hold its error's frames
    model = crosslane.load(tiny("bert", "embedder", **QUICK), BOTH, threads=1, plan=plan)
    lanes.broken.update(broken)
    model.embed(BULK[:60])
    asyncio.run(model.aembed(["a"]))
    references = [weakref.ref(lane) for lane in model._deployment.lanes]
    del model

    def is_freed():
        gc.collect()
        return not any(reference() for reference in references)

    until(is_freed)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("queued", [False, True], ids=["idle", "with calls queued"])
def test_a_forked_child_can_use_the_model(deploy, lanes, busy, spawn, queued):
    model, context = deploy(device=BOTH, plan="cpu+gpu"), multiprocessing.get_context("fork")
    wanted = model.embed(BULK[:60])  # which starts the parent's threads

    def use():
        lanes.before = lambda *_: None
        assert model.status().queued_tokens == 0
        assert_close(model.embed(BULK[:60], timeout=PATIENCE), wanted)
        assert_close(asyncio.run(model.aembed(BULK[:1], timeout=PATIENCE)), wanted[:1])

    with busy(model) if queued else nullcontext():
        call = spawn(model.embed, QUERIES[:1])
        until(lambda: model.status().queued_tokens if queued else call.done())
        child = context.Process(target=use, daemon=True)
        child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    assert len(call.result(PATIENCE)) == 1
