"""The persistent kernel, and resident mode, on a real GPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import crosslane
from crosslane.backends import open_backends
from tests.backends import op_table, persistent_table
from tests.backends.persistent_table import CASES, PAGED, SHAPES, always_wins

pytestmark = pytest.mark.gpu

EMBEDDER = CASES[0]


@pytest.fixture(autouse=True)
def hopper():
    import torch

    from crosslane.backends.cuda import capabilities

    if not capabilities.of(torch.device("cuda:0")).persistent_shared_bytes:
        pytest.skip("needs a GPU with Hopper's shared memory")


@pytest.fixture
def resident(monkeypatch):
    """Makes lanes whose short batches all go to the resident kernel."""
    always_wins(monkeypatch)
    (backend,), lanes = open_backends("cuda", "fp16", None, None, 0.1, True), []
    until(lambda: not backend.gate.page.is_wanted(time.monotonic()))

    def make(case=EMBEDDER):
        lanes.append(lane := backend.compile(case.program(), 256))
        lane.warm()
        return lane

    make.gate = backend.gate
    yield make
    for lane in lanes:
        lane.close()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run(lane, lengths=(16,), case=EMBEDDER):
    op_table.assert_rows_match(lane.run(case.batch(lengths)), case, lengths, "fp16")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("case", CASES + PAGED, ids=lambda case: case.name)
def test_a_pass_matches_the_reference(case, precision, monkeypatch, caplog):
    asked = always_wins(monkeypatch)
    with caplog.at_level("INFO", "crosslane"):
        persistent_table.check(case, open_backends("cuda", precision)[0])
    assert "left out" not in caplog.text
    assert len(asked) == caplog.text.count("as a persistent") == (2 if case.paged else 3)


def test_two_models_run_side_by_side_and_never_vary(monkeypatch):
    always_wins(monkeypatch)
    lanes = [open_backends("cuda")[0].compile(EMBEDDER.program(), 64) for _ in range(2)]
    batches = [EMBEDDER.batch(lengths) for lengths in SHAPES]
    want = [lanes[0].run(batch) for batch in batches]

    def repeat(lane):
        for batch, rows in zip(batches * 300, want * 300, strict=True):
            np.testing.assert_array_equal(lane.run(batch), rows)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, lanes * 2))
    for lane in lanes:
        lane.close()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_resident_kernel_matches_the_reference(case, resident):
    lane = resident(case)
    before = lane.core.home.residence.orders
    for lengths in [*SHAPES, (160, 9)]:
        run(lane, lengths, case)
    assert lane.core.home.residence.orders == before + len(SHAPES)


def test_it_leaves_when_idle_and_comes_back(resident):
    lane = resident()
    residence = lane.core.home.residence
    for _ in range(3):
        before = residence.launches
        run(lane)
        assert residence.launches == before + 1
        until(lambda: not residence.is_occupied)


def test_no_order_is_lost_while_it_comes_and_goes(resident):
    import torch

    from crosslane.backends.cuda.suspension import suspension_of

    lane = resident()
    residence, device = lane.core.home.residence, torch.device("cuda:0")
    launches, orders = residence.launches, residence.orders

    def ask(lengths):
        while residence.launches < launches + 8:
            run(lane, lengths)

    with ThreadPoolExecutor(3) as threads:
        asking = [threads.submit(ask, lengths) for lengths in SHAPES[2:5]]
        while not all(each.done() for each in asking):
            torch.cuda.synchronize()  # which waits for the kernel to leave of itself
            with suspension_of(device).drained():
                assert not residence.is_occupied
            time.sleep(0.01)
    assert [each.exception() for each in asking] == [None] * 3
    assert residence.orders > orders + 8


def test_it_takes_no_batch_while_some_work_wants_the_gate(resident):
    lane = resident()
    residence = lane.core.home.residence
    run(lane)
    orders = residence.orders
    resident.gate.watching(lambda: run(lane))
    assert residence.orders == orders


def test_models_take_turns_at_the_reserved_sms(resident):
    lanes = [(resident(case), case) for case in CASES[:2]]
    residence = lanes[0][0].core.home.residence
    for _ in range(50):
        for lane, case in lanes:
            run(lane, (9,), case)
    for lane, case in lanes:
        until(lambda: not residence.is_occupied)
        before = residence.orders
        run(lane, (9,), case)
        assert residence.orders == before + 1


@pytest.mark.parametrize("cause", ["a guest", "a long batch", "closing"])
def test_it_leaves_long_before_it_is_idle(cause, monkeypatch):
    from crosslane.backends.cuda import suspension

    for limit in ("IDLE_SECONDS", "STAY_SECONDS"):
        monkeypatch.setattr(suspension, limit, 4.0)
    always_wins(monkeypatch)
    (backend,) = open_backends("cuda", "fp16", None, None, 0.123, True)  # a home of its own
    lane = backend.compile(EMBEDDER.program(), 256)
    lane.warm()
    residence, began = lane.core.home.residence, time.monotonic()
    until(lambda: run(lane) or residence.is_occupied)
    {
        "a guest": lambda: backend.gate.watching(lambda: None),
        "a long batch": lambda: run(lane, (160,)),
        "closing": lane.close,
    }[cause]()
    until(lambda: not residence.is_occupied)
    assert time.monotonic() - began < suspension.IDLE_SECONDS
    lane.close()


@pytest.mark.hub
@pytest.mark.parametrize("settings", [{}, {"reserve": 0.35, "resident": True}])
def test_minilm_is_the_same_as_on_the_cpu(settings, hub_model, monkeypatch, caplog):
    always_wins(monkeypatch)
    name = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["An egg.", "How long do you boil an egg? " * 3, "Six minutes, for a soft yolk. " * 6]
    crosslane.configure(**settings)
    try:
        with crosslane.load(name, "cuda") as model, crosslane.load(name, "cpu", "fp32") as oracle:
            for text in texts:
                assert model.embed([text])[0] @ oracle.embed([text])[0] >= 0.9999
            home = model._deployment.lanes[0].core.home
    finally:
        crosslane.configure(reserve=None, resident=False)
    assert not caplog.messages
    assert bool(home and home.residence.orders) == bool(settings)
