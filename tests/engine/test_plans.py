"""Every plan gives the same answers, and runs where it says."""

import re
from contextlib import suppress
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

import crosslane
from crosslane import backends
from crosslane.backends import reference
from crosslane.backends.cpu import backend as cpu
from crosslane.engine import loading
from crosslane.errors import DeviceError, InputError
from tests.conftest import Target
from tests.engine.watching import BOTH, BULK, PATIENCE, QUERIES, stations, until, until_idle
from tests.tiny_checkpoints import TEXTS, cosines

PLANS = ["cpu", "gpu", "cpu+gpu", "gpu+cpu", "auto"]
INPUTS = [TEXTS[:1], [*TEXTS, *TEXTS[:2], *BULK[:100]]]


@pytest.fixture(
    params=[Target(BOTH, "fp32"), pytest.param(Target("cuda,cpu", "fp16"), marks=pytest.mark.gpu)],
    ids=lambda pair: pair.device,
)
def pair(request):
    return request.param


def assert_ran_by(plan, model, lanes):
    used = {name: count for name, count in model.status().batches.items() if count}
    names = {re.sub(r"reference|cuda:\d+", "gpu", name) for name in used}
    assert names
    if plan != "auto":
        assert names == {plan}
        # Each of its devices has seen every batch, and no other device has seen any.
        counts = {device: len(batches) for device, batches in lanes.ran.items()}
        assert counts == dict.fromkeys(plan.split("+"), sum(used.values()))
    assert not model.status().degraded


@pytest.mark.parametrize("plan", PLANS)
def test_vectors(deploy, lanes, pair, plan):
    plain = deploy()
    wanted = [(plain.embed(texts), plain.embed_chunks(texts, overlap=4)) for texts in INPUTS]
    model = deploy("embedder", pair.device, pair.precision, plan=plan)
    lanes.ran.clear()
    for texts, (vectors, chunks) in zip(INPUTS, wanted, strict=True):
        assert cosines(model.embed(texts), vectors).min() >= pair.least_cosine
        got = model.embed_chunks(texts, overlap=4)
        assert cosines(got.vectors, chunks.vectors).min() >= pair.least_cosine
        np.testing.assert_array_equal((got.index, got.end), (chunks.index, chunks.end))
    assert_ran_by(plan, model, lanes)


@pytest.mark.parametrize("plan", PLANS)
def test_scores(deploy, lanes, pair, plan):
    wanted = [deploy("reranker").rerank("the cat", texts) for texts in INPUTS]
    model = deploy("reranker", pair.device, pair.precision, plan=plan)
    lanes.ran.clear()
    for texts, scores in zip(INPUTS, wanted, strict=True):
        assert model.rerank("the cat", texts) == pytest.approx(scores, abs=pair.score_tolerance)
    assert_ran_by(plan, model, lanes)


@pytest.mark.parametrize("plan", PLANS)
def test_labels(deploy, lanes, plan):
    wanted = deploy("classifier").classify(INPUTS[1])
    model = deploy("classifier", BOTH, plan=plan)
    lanes.ran.clear()
    assert model.classify(INPUTS[1]) == [pytest.approx(row, abs=0.001) for row in wanted]
    assert_ran_by(plan, model, lanes)


@pytest.mark.parametrize("order", [["cpu", "gpu"], ["gpu", "cpu"]], ids="+".join)
def test_a_mixed_plan_visits_its_devices_in_order(deploy, lanes, order):
    deploy(device=BOTH, plan="+".join(order)).embed(["a"])
    assert list(lanes.ran) == order


def test_auto_goes_round_a_device_that_is_stuck(deploy, lanes, spawn):
    model, visited, released = deploy(device=BOTH), [], Event()

    def stick_on_the_first(device, _batch):
        visited.append(device)
        assert device != visited[0] or released.wait(PATIENCE)

    def is_answered():
        with suppress(crosslane.DeadlineError):
            return model.embed(QUERIES[1:2], timeout=0.05) is not None

    until_idle(model)
    lanes.before = stick_on_the_first
    try:
        stuck = spawn(model.embed, QUERIES[:1])
        until(lambda: visited)
        until(is_answered)
    finally:
        released.set()
    assert len(stuck.result(PATIENCE)) == 1


def test_the_cpu_lane_stands_by_only_beside_a_contended_gpu(deploy, monkeypatch):
    model, asked = deploy(device=BOTH), []
    delays = {}
    for station in stations(model):
        delays[station.name] = SimpleNamespace(delay=0.0, easing=False, observe=lambda _: None)
        monkeypatch.setattr(station, "contention", delays[station.name])
    monkeypatch.setattr(cpu._CpuLane, "stand_by", lambda _, seconds: asked.append(seconds))
    for query in QUERIES[:20]:
        model.embed([query])
    assert not asked

    delays["reference"].delay = PATIENCE
    until(lambda: len(model.embed(QUERIES[:1])) and max(asked, default=0) > 0)
    assert max(asked) < 1


@pytest.mark.parametrize(("device", "plan"), [("cpu", "gpu"), ("reference", "cpu+gpu"), (BOTH, 7)])
def test_a_plan_that_the_devices_do_not_have(deploy, device, plan):
    with pytest.raises(InputError, match=r"no plan .* use one of auto, "):
        deploy(device=device, plan=plan)


@pytest.mark.parametrize("stage", ["compile", "warm"])
def test_a_gpu_that_cannot_take_the_model_is_skipped_only_under_auto(
    deploy, monkeypatch, caplog, stage
):
    def refuse(*_):
        raise DeviceError("there is no room")

    def find_stand_in(device, *options):
        return backends.open_backends(BOTH if device == "auto" else device, *options)

    owner = reference.ReferenceBackend if stage == "compile" else reference._ReferenceLane
    monkeypatch.setattr(owner, stage, refuse)
    monkeypatch.setattr(loading, "open_backends", find_stand_in)
    model = deploy(device="auto")
    assert [lane.device for lane in model.status().lanes] == [model.device] == ["cpu"]
    assert len(model.embed(["a"])) == 1
    assert "reference is left out: there is no room" in caplog.text
    for options in ({"device": BOTH}, {"device": "auto", "plan": "gpu"}):
        with pytest.raises(DeviceError, match="no room"):
            deploy(**options)
