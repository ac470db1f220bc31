"""Callers that leave, steps that fail, full queues, and the end of a model or a process."""

import asyncio
import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from threading import Semaphore

import numpy as np
import pytest

import crosslane
from crosslane.engine import courtesy
from crosslane.engine.generation.sampling import Sampler
from crosslane.errors import DeviceError, NumericalError
from crosslane.preemption._gate import Gate
from crosslane.scheduling.sequences import Sequences
from tests.engine.decoding import load_endless, policy, prompt, until_pages_are_free, until_waiting
from tests.engine.watching import PATIENCE, until

PRIORITIES = pytest.mark.parametrize("priority", ["online", "offline"])


@contextmanager
def rationed(lanes, steps):
    """Only so many steps run until the block ends, and one more for each `release`."""
    ration = Semaphore(steps)
    lanes.before = lambda *_: ration.acquire(timeout=PATIENCE)
    try:
        yield ration
    finally:
        ration.release(10_000)


def assert_was_cut_short(model, lanes):
    until_pages_are_free(model)
    assert len(lanes.ran["cpu"]) <= 2
    assert model.status().queued_tokens == 0
    assert len(model.generate("the cat", 3).token_ids) == 3


@PRIORITIES
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_stream_that_is_left_frees_its_pages(decoder, lanes, priority, how):
    model = decoder()
    with rationed(lanes, 1):
        stream = model.stream(prompt(40), 200, priority=priority)
        assert len(next(stream).token_ids) == 1
        if how == "closed":
            stream.close()
        del stream
    assert_was_cut_short(model, lanes)


@pytest.mark.parametrize("how", ["closed", "dropped", "cancelled"])
def test_an_async_caller_that_leaves_frees_its_pages(decoder, lanes, how):
    model = decoder()

    async def leave():
        if how == "cancelled":
            task = asyncio.create_task(model.agenerate(prompt(40), 200))
            await asyncio.to_thread(until, lambda: lanes.ran["cpu"])
            task.cancel()
        else:
            stream = model.astream(prompt(40), 200)
            await anext(stream)
            if how == "closed":
                await stream.aclose()
            del stream
        await asyncio.to_thread(until, lambda: not model._generator.loops._loops[False].jobs)

    with rationed(lanes, 1):
        asyncio.run(leave())
    assert_was_cut_short(model, lanes)


def test_ctrl_c_frees_the_pages(decoder, lanes):
    model, main = decoder(), threading.main_thread().ident

    def interrupt():
        lanes.after = lambda: None
        until(lambda: any(job.on_settled for job in model._generator.loops._loops[False].jobs))
        signal.pthread_kill(main, signal.SIGINT)

    lanes.after = interrupt
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with rationed(lanes, 1), pytest.raises(KeyboardInterrupt):
            model.generate(prompt(40), 200)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert_was_cut_short(model, lanes)


@PRIORITIES
def test_a_timeout_ends_a_call_whose_step_is_stuck(decoder, lanes, priority):
    model, usage = decoder(), crosslane.Usage()
    terms = {"timeout": 0.02, "priority": priority}
    calls = (
        lambda: model.generate(prompt(9), usage=usage, **terms),
        lambda: next(model.stream(prompt(9), **terms)),
        lambda: model.logprobs(prompt(9), **terms),
        lambda: asyncio.run(model.agenerate(prompt(9), **terms)),
        lambda: asyncio.run(model.alogprobs(prompt(9), **terms)),
        lambda: model.generate("a", timeout=0),
    )
    with lanes.held():
        for call in calls:
            with pytest.raises(crosslane.DeadlineError, match="within the timeout"):
                call()
    assert_was_cut_short(model, lanes)
    assert usage.tokens == 0


def test_a_timeout_ends_a_stream_that_nobody_is_reading(decoder, lanes):
    model = decoder()
    with rationed(lanes, 1):
        stream = model.stream(prompt(9), 200, timeout=PATIENCE)
        next(stream)
        (job,) = model._generator.loops._loops[False].jobs
        job.deadline = time.monotonic()
    until_pages_are_free(model)
    with pytest.raises(crosslane.DeadlineError):
        next(stream)


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(decoder, lanes):
    model = decoder()
    wanted = model.generate(prompt(9), 50).token_ids
    with rationed(lanes, 1):
        stream = model.stream(prompt(9), 50)
        first = next(stream)
    until_pages_are_free(model)
    (rest,) = stream
    assert (first.token_ids + rest.token_ids, rest.finish_reason) == (wanted, "length")


def test_a_blocking_stream_outlives_the_event_loop_that_it_began_in(decoder, lanes):
    stream = decoder().stream(prompt(9), 5)

    async def begin():
        return next(stream)

    with rationed(lanes, 1):
        first = asyncio.run(begin())
    assert sum(len(piece.token_ids) for piece in [first, *stream]) == 5


def test_a_full_queue_refuses_its_own_priority_alone(decoder, lanes, spawn):
    model = decoder(max_queue=20)
    with lanes.held() as reached:
        calls = [spawn(model.generate, prompt(50), 2, priority="offline")]
        assert reached.wait(PATIENCE)
        calls.append(spawn(model.generate, prompt(30), 2, priority="offline"))
        until_waiting(model, 30)
        for call in (model.generate, model.logprobs):
            with pytest.raises(crosslane.OverloadError, match="30 tokens are waiting"):
                call("the cat", priority="offline")
        lanes.before = lambda *_: None
        assert len(model.generate("the cat", 2).token_ids) == 2
    assert [len(call.result(PATIENCE).token_ids) for call in calls] == [2, 2]
    assert model.generate("the cat", 2, priority="offline").finish_reason == "length"


def test_a_guest_generates_offline_and_with_courtesy(decoder, lanes):
    model, intervals = decoder(), []
    lanes.after = lambda: intervals.append(sys.getswitchinterval())
    with crosslane.offline():
        model.generate("the cat", 2)
        list(model.stream("the cat", 2))
        model.logprobs("the cat")
    assert model.status().batches == {"cpu": 0, "cpu offline": 5}
    assert max(intervals) < 0.0002
    until(lambda: not courtesy._jobs)


def test_offline_work_advances_under_steady_online_generation(decoder, spawn):
    model = decoder()
    bulk = spawn(model.generate, prompt(30), 20, priority="offline")
    until(lambda: model.generate(prompt(5), 100) and bulk.done())
    assert len(bulk.result().token_ids) == 20


def test_the_time_between_online_steps_earns_offline_work_its_floor(decoder):
    model, gate = decoder(), Gate("")  # which no step holds
    model._generator.loops.pipelines[0].cpu_gate, gate.floor = gate, 1 - 1e-9

    def is_owed_a_turn():
        gate.page.want(time.monotonic() + 1)
        model.generate("the cat", 2)
        return gate.turn_left() > 0

    until(is_owed_a_turn)
    assert gate.page.word == 0


def test_a_samplers_error_spares_its_neighbours(decoder, lanes, spawn, monkeypatch):
    model, pick = decoder(), Sampler.pick
    wanted = model.generate(prompt(9), 6).token_ids

    def poisoned(sampler, logits):
        return pick(sampler, logits * np.nan if sampler._options.seed else logits)

    monkeypatch.setattr(Sampler, "pick", poisoned)
    with lanes.held() as reached:
        sound = spawn(model.generate, prompt(9), 6)
        assert reached.wait(PATIENCE)
        doomed = spawn(model.generate, prompt(5), 6, seed=1)
        until(lambda: model._generator.loops._loops[False].notes.qsize())
    assert isinstance(doomed.exception(PATIENCE), NumericalError)
    assert (sound.result(PATIENCE).token_ids, max(lanes.sequences())) == (wanted, 2)
    until_pages_are_free(model)


@pytest.mark.parametrize("split", [{}, {"device": "cpu,reference", "shares": [1, 1]}], ids=str)
def test_a_failed_step_fails_its_own_sequences_alone(decoder, lanes, spawn, split):
    model, failures = decoder(**split), [MemoryError("no room")]

    def fail_once():
        if failures:
            raise failures.pop()

    lanes.after = fail_once
    with lanes.held() as reached:
        doomed = spawn(model.generate, prompt(40), 6)
        assert reached.wait(PATIENCE)
        spared = spawn(model.generate, prompt(40), 6)
        until_waiting(model, 40)
    with pytest.raises(DeviceError, match="no room"):
        doomed.result(PATIENCE)
    assert spared.result(PATIENCE) == decoder().generate(prompt(40), 6)
    assert not model.status().degraded

    lanes.broken.add("cpu")
    with pytest.raises(DeviceError, match="fell off the bus"):
        model.logprobs("the cat")
    assert model.status().degraded
    until_pages_are_free(model)


def test_nobody_is_left_waiting_if_a_loop_itself_fails(decoder, monkeypatch):
    model = decoder()
    monkeypatch.setattr(Sequences, "plan", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(crosslane.CrosslaneError, match=r"stopped on ZeroDiv.*load it again"):
            model.generate("the cat")
    assert model.status().degraded


@PRIORITIES
def test_closing_fails_the_calls_under_way(decoder, lanes, spawn, priority):
    model = decoder()
    with rationed(lanes, 1):
        stream = model.stream(prompt(9), 200, priority=priority)
        next(stream)
        until(lambda: policy(model)._lanes[priority == "offline"].step)
        calls = [
            spawn(model.generate, prompt(9), priority=priority),
            spawn(asyncio.run, model.alogprobs(prompt(9), priority=priority)),
            spawn(next, stream),
        ]
        model.close()
        calls += [spawn(model.generate, "a"), spawn(model.embed, ["a"])]
        for call in calls:
            with pytest.raises(crosslane.CrosslaneError, match="is closed"):
                call.result(PATIENCE)
    model.close()
    assert (model.status().degraded, model.status().queued_tokens) == (False, 0)


def test_a_dropped_model_is_freed_once_its_last_stream_is(decoder_folder, lanes):
    before = set(threading.enumerate())
    model = load_endless(decoder_folder, "cpu,reference", shares=[1, 1])
    model.generate("the cat", 2, priority="offline")
    pipelines = model._generator.loops.pipelines
    references = [weakref.ref(lane) for each in pipelines for lane in each.lanes]
    stream = model.stream("the cat", 5)
    del model, pipelines
    gc.collect()
    assert sum(len(piece.token_ids) for piece in stream) == 5
    until(lambda: not any(reference() for reference in references))
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "in the middle of a step"])
def test_a_forked_child_can_generate(decoder, lanes, busy):
    model = decoder()
    wanted = model.generate(prompt(40), 8)
    model.generate(prompt(40), 8, priority="offline")
    stream = model.stream(prompt(40, 1), 100)

    def use():
        lanes.before = lambda *_: None
        for priority in ("online", "offline"):
            made = model.generate(prompt(40), 8, priority=priority, timeout=PATIENCE)
            assert made.token_ids == wanted.token_ids
        if busy:
            with pytest.raises(crosslane.CrosslaneError, match="began before a fork"):
                next(stream)

    with rationed(lanes, 1) if busy else nullcontext():
        begun = [next(stream)] if busy else []
        child = multiprocessing.get_context("fork").Process(target=use, daemon=True)
        child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    assert sum(len(piece.token_ids) for piece in [*begun, *stream]) == 100


def test_the_interpreter_exits_quietly_in_the_middle_of_generation(decoder_folder):
    script = f"""
import crosslane
model = crosslane.load({str(decoder_folder)!r}, "cpu", threads=1)
streams = []
for priority in ("online", "offline") * 16:
    schema = {{"type": "string", "minLength": 5000}}
    streams.append(model.stream("the dog", None, priority=priority, json_schema=schema))
    next(streams[-1])
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE)
    assert (ran.returncode, ran.stderr) == (0, b"")
