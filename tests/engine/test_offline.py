"""Offline calls: they yield to online ones, lose nothing by it, and always get to finish."""

import asyncio
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event, main_thread

import numpy as np
import pytest

import crosslane
from crosslane.backends import reference
from crosslane.errors import InputError
from tests.engine.watching import (
    BOTH,
    BULK,
    PATIENCE,
    QUERIES,
    QUERY_TOKENS,
    assert_close,
    until,
    until_idle,
)
from tests.preemption.fakes.remote import OFFLINE, Remote

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_every_device = pytest.mark.parametrize("device", ["cpu", "reference", GPU])
A_WHILE = 0.3  # seconds, in which an offline call that was not suspended would have ended


@pytest.fixture(autouse=True)
def usual_settings():
    yield
    crosslane.configure(offline_floor=0.1, reserve=None)


def gate_of(model):
    return model._deployment.backends[0].gate


@pytest.fixture
def repeating(spawn):
    """In `with repeating(call) as results`, a thread makes the call again and again."""

    @contextmanager
    def repeating(call):
        over, results = Event(), []

        def repeat():
            while not over.is_set():
                results.append(call())

        thread = spawn(repeat)
        try:
            until(lambda: results or thread.done())
            yield results
        finally:
            over.set()
            thread.result(PATIENCE)

    return repeating


@pytest.fixture
def raised(repeating):
    """Keeps a gate up, with holds that overlap, and no floor."""

    @contextmanager
    def raised(gate):
        tickets = []

        def renew():
            tickets.append(gate.page.raise_(time.monotonic()))
            if len(tickets) > 1:
                gate.page.lower(tickets.pop(0), time.monotonic(), 0.0)
            time.sleep(0.005)

        with repeating(renew):
            yield
        gate.page.lower(tickets.pop(), time.monotonic(), 0.0)

    return raised


@on_every_device
def test_every_call_has_an_offline_form(deploy, device):
    embedder, reranker = deploy(device=device), deploy("reranker", device)
    calls = [
        lambda **how: embedder.embed(BULK, **how),
        lambda **how: asyncio.run(embedder.aembed(QUERIES[:1], **how)),
        lambda **how: embedder.embed_chunks([" ".join(BULK[:3])], overlap=4, **how).vectors,
        lambda **how: reranker.rerank("a", QUERIES[:9], **how),
        lambda **how: reranker.rank("a", QUERIES[:30], prefilter=embedder, keep=5, **how).scores,
        lambda **how: [list(each.values()) for each in reranker.classify(QUERIES[:3], **how)],
    ]
    offline = [call(priority="offline") for call in calls]
    for model in (embedder, reranker):
        used = [plan for plan, batches in model.status().batches.items() if batches]
        assert used == [f"{model.device} offline"]
    for call, result in zip(calls, offline, strict=True):
        assert_close(result, call())


@pytest.mark.parametrize("priority", ["low", "", None, 1, ["offline"]])
def test_an_unknown_priority_is_refused(deploy, priority):
    with pytest.raises(InputError, match='"online" or "offline"'):
        deploy().embed(["a"], priority=priority)


@on_every_device
def test_one_gate_stops_every_models_offline_work_and_no_query(deploy, raised, spawn, device):
    models = [deploy(device=device) for _ in range(3)]
    wanted = models[0].embed(BULK, priority="offline")
    with raised(gate_of(models[0])):
        jobs = [spawn(model.embed, BULK, priority="offline") for model in models]
        time.sleep(A_WHILE)
        for model in models:
            assert_close(model.embed(BULK), wanted)
            assert_close(model.embed(BULK[:1]), wanted[:1])
        assert not any(job.done() for job in jobs)
    for job in jobs:
        np.testing.assert_array_equal(job.result(PATIENCE), wanted)


@on_every_device
def test_suspended_work_is_the_same_to_the_bit_and_is_counted(deploy, repeating, device):
    bulk, queries = deploy(device=device, precision="auto"), deploy("reranker", device, "auto")
    wanted, before = bulk.embed(BULK, priority="offline"), queries.status().lanes[0]
    with repeating(lambda: bulk.embed(BULK, priority="offline")) as results:

        def has_been_suspended_often():
            queries.rerank("a", QUERIES[:4])
            after = queries.status().lanes[0]
            enough = after.suspensions > before.suspensions + 100 and len(results) > 3
            return enough and after.time_to_yield is not None

        until(has_been_suspended_often)
    np.testing.assert_array_equal(results, [wanted] * len(results))
    assert queries.status().lanes[0].suspended > before.suspended


@on_every_device
def test_offline_work_advances_under_any_online_load(deploy, repeating, device):
    model = deploy(device=device)
    with repeating(lambda: model.embed(BULK)), repeating(lambda: model.embed(BULK)) as online:
        assert_close(model.embed(BULK, priority="offline", timeout=PATIENCE), online[0])


def test_with_a_floor_of_one_nothing_is_suspended(deploy, repeating):
    model = deploy()
    crosslane.configure(offline_floor=1)
    before = model.status().lanes[0].suspensions
    with repeating(lambda: model.embed(BULK, priority="offline")):
        for query in QUERIES[:20]:
            model.embed([query])
    assert model.status().lanes[0].suspensions == before


@pytest.mark.parametrize(
    "setting", [{"offline_floor": 0}, {"offline_floor": None}, {"reserve": 0.9}, {"reserve": "10%"}]
)
def test_a_bad_setting_changes_none(deploy, setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} must be a number from 0.01"):
        crosslane.configure(**{"offline_floor": 0.5, **setting})
    assert gate_of(deploy()).floor == 0.1


@pytest.mark.parametrize("error", [KeyboardInterrupt, asyncio.CancelledError, ZeroDivisionError])
def test_an_error_in_a_query_lowers_the_gate(deploy, monkeypatch, error):
    model, seen = deploy(device="reference"), []
    gate = gate_of(model)

    def fail(*_):
        seen.append(gate.page.word)
        raise error

    monkeypatch.setattr(reference, "evaluate", fail)
    with pytest.raises(error):
        gate.watching(lambda: model.embed(["a"]))
    assert seen[0]
    assert not gate.page.word


@on_every_device
def test_a_suspended_call_can_be_left(deploy, raised, device):
    model = deploy(device=device)

    async def cancel():
        job = asyncio.create_task(model.aembed(BULK * 9, priority="offline"))
        await asyncio.sleep(A_WHILE)
        assert job.cancel()

    with raised(gate_of(model)):
        asyncio.run(cancel())
        with pytest.raises(crosslane.DeadlineError):
            model.embed(QUERIES[:1], priority="offline", timeout=0.05)
        assert model.status().queued_tokens == 0
    assert_close(model.embed(QUERIES[:1], priority="offline"), model.embed(QUERIES[:1]))


def test_an_offline_backlog_refuses_no_query(deploy, raised, spawn):
    model = deploy(device="reference", max_queue=QUERY_TOKENS)
    with raised(gate_of(model)):
        job = spawn(model.embed, BULK, priority="offline")
        until(lambda: model.status().queued_tokens > 2048)
        assert len(model.embed(QUERIES[:1])) == 1
        with pytest.raises(crosslane.OverloadError):
            model.embed(QUERIES[:1], priority="offline")
    assert len(job.result(PATIENCE)) == len(BULK)


@on_every_device
def test_models_come_and_go_beside_both_kinds_of_work(deploy, repeating, device):
    model = deploy(device=device)
    bulk, query = model.embed(BULK, priority="offline"), model.embed(QUERIES[:1])
    with (
        repeating(lambda: model.embed(BULK, priority="offline")) as bulks,
        repeating(lambda: (time.sleep(0.001), model.embed(QUERIES[:1]))[1]) as queries,
        deploy(device=device) as other,
    ):
        assert_close(other.embed(BULK, priority="offline"), bulk)
    np.testing.assert_array_equal(bulks, [bulk] * len(bulks))
    np.testing.assert_array_equal(queries, [query] * len(queries))


@pytest.mark.parametrize("plan", ["auto", "gpu", "cpu+gpu"])
def test_offline_work_on_a_failed_gpu_moves_to_the_cpu(deploy, lanes, plan):
    model = deploy(device=BOTH, plan=plan)
    lanes.ran.clear()  # of calibration
    wanted = model.embed(BULK, priority="offline")
    assert set(lanes.ran) == {"gpu"}
    lanes.broken.add("gpu")
    assert_close(model.embed(BULK, priority="offline"), wanted)
    assert [lane.problem is not None for lane in model.status().lanes] == [True, False]


def test_calls_are_offline_inside_a_guests_block_and_not_after_it(deploy):
    model = deploy()

    async def use():
        with crosslane.offline():
            await model.aembed(["a"])
            later = asyncio.create_task(model.aembed(["b"]))
        await later

    asyncio.run(use())
    assert model.status().batches == {"cpu": 1, "cpu offline": 1}


def test_closing_does_not_wait_for_a_starved_offline_batch(deploy, raised, spawn):
    model = deploy()
    with raised(gate_of(model)):
        job = spawn(model.embed, BULK * 9, priority="offline")
        until(lambda: any(lock.locked() for lock in model._deployment.offline.lanes[0]._locks))
        spawn(model.close).result(PATIENCE)
    with pytest.raises(crosslane.CrosslaneError, match="is closed"):
        job.result(PATIENCE)


def test_async_offline_calls_leave_the_loops_threads_to_queries(deploy):
    model, released = deploy(), Event()

    async def use():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, released.wait)
        try:
            return await model.aembed(BULK, priority="offline", timeout=PATIENCE)
        finally:
            released.set()

    assert len(asyncio.run(use())) == len(BULK)


@on_every_device
def test_ctrl_c_in_a_query_lowers_the_gate(deploy, repeating, spawn, device):
    model = deploy(device=device)
    gate = gate_of(model)

    def interrupt():
        until(lambda: gate.page.word and gate.suspensions > before)
        signal.pthread_kill(main_thread().ident, signal.SIGINT)

    def ask_until_interrupted():
        interrupter = spawn(interrupt)
        while not interrupter.done() or not interrupter.exception():
            model.embed(BULK[:30])

    with repeating(lambda: model.embed(BULK, priority="offline")):
        before = gate.suspensions
        with pytest.raises(KeyboardInterrupt):
            ask_until_interrupted()
    if device != "cuda":  # whose gate other processes may be holding
        until_idle(model)
        assert not gate.page.word
    assert len(model.embed(BULK, priority="offline", timeout=PATIENCE)) == len(BULK)


def test_threads_switch_promptly_only_during_a_long_offline_call(deploy, lanes):
    model, usual, seen = deploy(), sys.getswitchinterval(), set()
    lanes.after = lambda: seen.add(sys.getswitchinterval() < usual)
    model.embed(BULK)
    assert (seen.pop(), seen) == (False, set())
    model.embed(BULK, priority="offline")
    assert (seen, sys.getswitchinterval()) == ({True}, usual)


def test_a_long_list_is_read_in_steps(deploy):
    model, texts = deploy(), QUERIES * 9
    assert_close(model.embed(texts, priority="offline"), np.tile(model.embed(QUERIES), (9, 1)))
    with pytest.raises(InputError, match="text 4608 is None"):
        model.embed([*texts, None], priority="offline")


@pytest.mark.gpu
def test_nothing_is_allocated_or_captured_once_a_model_is_loaded(deploy, repeating, monkeypatch):
    import torch

    model = deploy(device="cuda", precision="auto")
    monkeypatch.delattr(type(model._deployment.lanes[0]), "_capture")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with repeating(lambda: model.embed(BULK * 9, priority="offline")):
        for count in (1, 3, 20, 200):
            model.embed(BULK[:count])
            model.embed(BULK[:count], priority="offline")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
def test_the_programs_own_frees_and_syncs_hang_nothing(deploy, repeating):
    import torch

    def free():
        torch.empty(2**26, device="cuda")
        torch.cuda.empty_cache()
        torch.cuda.synchronize()

    model = deploy(device="cuda")
    wanted = model.embed(QUERIES[:1])
    with repeating(lambda: model.embed(BULK, priority="offline")), repeating(free):
        for _ in range(50):
            assert_close(model.embed(QUERIES[:1]), wanted)


@pytest.mark.gpu
def test_a_killed_holder_is_forgotten(deploy):
    from crosslane.backends.cuda.driver import Driver

    model = deploy(device="cuda")
    script = f"""
import os, time
from crosslane.preemption._gate import Gate, gate_path
gate = Gate(gate_path({Driver().uuid(0)!r}))
gate.page.raise_(time.monotonic())
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert len(model.embed(BULK, priority="offline", timeout=PATIENCE)) == len(BULK)


@pytest.mark.gpu
def test_a_killed_guest_does_not_disturb_queries(deploy, repeating):
    model = deploy(device="cuda")
    with (
        Remote("torch_guest", prefix=OFFLINE) as guest,
        repeating(lambda: (time.sleep(0.001), model.embed(QUERIES[:1]))[1]) as answers,
    ):
        assert guest("eager()")
        guest.send("all(eager() for _ in range(10**9))")
        until(lambda: gate_of(model).would_suspend() and not guest.answers_within(0.1))
        guest.process.kill()
        guest.process.wait()
        answered = len(answers)
        until(lambda: len(answers) > answered + 20)
    np.testing.assert_array_equal(answers, [answers[0]] * len(answers))
    assert not model.status().degraded


@pytest.mark.gpu
def test_with_a_reservation_offline_work_passes_a_raised_gate(deploy, raised):
    import torch

    from crosslane.backends.cuda.kernels.launch import confined

    crosslane.configure(reserve=0.1)
    model = deploy(device="cuda", precision="auto")
    with raised(gate_of(model)):
        vectors = model.embed(BULK, priority="offline", timeout=PATIENCE)
    np.testing.assert_allclose(vectors, model.embed(BULK), atol=0.01)
    every = torch.cuda.get_device_properties(0).multi_processor_count
    stream = model._deployment.offline.lanes[0].core.stream
    assert 0.5 * every < confined[stream.cuda_stream] <= 0.9 * every
