"""What a caller can do to a call that is under way: forget it, change its input, or fork."""

import asyncio
import gc
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from itertools import count
from threading import Event

import numpy as np
import pytest

import crosslane
from crosslane.backends import open_backends
from crosslane.engine import calibration, feeding, loading
from crosslane.engine.dispatch import ENGINE
from crosslane.program import Batch
from crosslane.scheduling import Request
from tests.engine.watching import BOTH, BULK, PATIENCE, QUERIES, assert_close, until, until_idle


@pytest.mark.parametrize("texts", [QUERIES[:1], BULK], ids=["query", "bulk"])
def test_collecting_a_forgotten_call_needs_no_lock(deploy, busy, lanes, spawn, texts):
    model, loop = deploy(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)

    def collect_inside_the_engine():
        with ENGINE._lock:
            call.close()  # as the garbage collector does

    with busy(model):
        task = loop.create_task(call := model.aembed(texts))
        while not model.status().queued_tokens:
            loop.run_until_complete(asyncio.sleep(0.001))
        loop.close()
        spawn(collect_inside_the_engine).result(PATIENCE)
    until_idle(model)
    assert not lanes.ran["cpu"]
    del task
    gc.collect()


def test_the_callers_list_may_change_during_the_call(deploy, lanes, monkeypatch):
    model, texts = deploy(), list(BULK)
    wanted = model.embed(texts)
    monkeypatch.setattr(feeding, "_MIN_SLICE", 1)
    monkeypatch.setattr(feeding, "_slice_stops", lambda texts, *_: [80, 120, 160, len(texts)])
    lanes.after = texts.clear
    assert_close(model.embed(texts), wanted)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_batch(deploy, spawn):
    model, over = deploy(), Event()
    wanted, lane = model.embed(QUERIES[:1]), model._deployment.lanes[0]
    batch = calibration.sample_batch(lane, lane.max_tokens)

    def keep_the_lane_busy():
        while not over.is_set():
            lane.run(batch)

    def use():
        assert_close(model.embed(QUERIES[:1], timeout=PATIENCE / 4), wanted)

    workers = [spawn(keep_the_lane_busy) for _ in range(2)]
    until(lambda: all(lock.locked() for lock in lane._locks))
    child = multiprocessing.get_context("fork").Process(target=use, daemon=True)
    child.start()
    over.set()
    child.join(PATIENCE)
    assert child.exitcode == 0
    assert [worker.result(PATIENCE) for worker in workers] == [None, None]


def test_an_interrupt_on_an_event_loop_loses_no_other_callers_work(deploy):
    model = deploy()
    plans, batch = model._deployment.plans, Batch.of([[1, 5, 2]])
    wanted = plans[0].stages[0].lane.run(batch)

    def interrupt(frame, event, _arg):
        if event == "call" and "scheduling" in frame.f_code.co_filename and next(calls) == place:
            raise KeyboardInterrupt

    for place in count():
        calls, other, own = count(), Request(batch, plans), Request(Batch.of([[1, 2]]), plans)
        other.on_settled = (told := Event()).set
        ENGINE.enqueue(other)
        ENGINE.enqueue(own)
        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                ENGINE.launch(own, within=PATIENCE)
                break
            finally:
                sys.setprofile(None)
        assert told.wait(PATIENCE), f"lost at call {place}"
        assert_close(other.rows, wanted)
        until_idle(model)
        assert model.status().queued_tokens == 0
    assert place > 10


def test_auto_does_without_a_gpu_that_fails_in_calibration(
    deploy, lanes, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(loading, "open_backends", lambda _, *rest: open_backends(BOTH, *rest))
    lanes.broken.add("gpu")
    assert deploy(device="auto").device == "cpu"
    assert "reference is left out" in caplog.text


def test_a_profile_from_a_starved_thread_or_from_long_ago_is_not_used(
    deploy, lanes, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as starved:
        starved.setattr(calibration, "_LEAST_CPU_SHARE", 0.75)
        starved.setattr(time, "thread_time", lambda: 0.0)
        deploy(device=BOTH)
    assert not list(tmp_path.rglob("*.json"))
    deploy(device=BOTH)
    for path in tmp_path.rglob("*.json"):
        os.utime(path, (0, 0))
    lanes.ran.clear()
    deploy(device=BOTH)
    assert lanes.ran


def test_a_prefiltered_rerank_is_refused_before_its_prefilter_runs(deploy, lanes):
    reranker, prefilter = deploy("reranker"), deploy()
    for wrong in ("drop", np.array([1, 2])):
        with pytest.raises(crosslane.CrosslaneError, match="long_text"):
            reranker.rerank("a", QUERIES, prefilter=prefilter, long_text=wrong)
    reranker._deployment.max_queue = 0
    with pytest.raises(crosslane.OverloadError):
        reranker.rerank("a", QUERIES, prefilter=prefilter)
    assert not lanes.ran


def test_odd_arguments(deploy):
    model = deploy("reranker")
    assert len(model.rerank("a", ["b"], timeout=10**400)) == 1
    for options in ({"raw": np.array([1, 0])}, {"fusion": 10**400}, {"timeout": float("nan")}):
        with pytest.raises(crosslane.CrosslaneError, match=next(iter(options))):
            model.rerank("a", ["b"], **options)
    with pytest.raises(crosslane.CrosslaneError, match="NUL"), crosslane.trace("a\0"):
        pass
