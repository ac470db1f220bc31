"""Resident mode with no GPU: the host's real protocol, and the real kernel on a model of one."""

import ctypes
import mmap
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

from crosslane.backends.cuda import _link
from crosslane.backends.cuda.link import Port
from crosslane.backends.cuda.lowering import Span
from crosslane.backends.cuda.memory import Budget
from crosslane.backends.cuda.persistent.kernel import Persistent
from crosslane.backends.cuda.persistent.resident import DeclinedError, Home, once_settled, order
from crosslane.backends.cuda.persistent.source import new_barrier
from crosslane.backends.cuda.staging import Bucket, bucket_size
from crosslane.preemption._gate import Gate
from crosslane.program import Pooling
from tests.backends import op_table
from tests.backends.compiling import on_host
from tests.backends.modelled_kernel import use_model

HOST, LONG = torch.device("cpu"), 4.0  # seconds: near the most that the ring holds


def tiny(b, rng):
    x = op_table.norm(b, rng, op_table.embed(b, rng, 32))
    b.pool(op_table.linear(b, rng, x, 32), Pooling.MEAN)


CASE = op_table.Case("tiny", tiny)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so"
    source = Path(__file__).with_name("gpu_model") / "driver.c"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


class Rig:
    def __init__(self, driver, gpu, idle, stay):
        self.gate, self._page, self._gpu, self._kept = Gate(""), mmap.mmap(-1, 4096), gpu, []
        self.status = ctypes.c_int.in_dll(ctypes.CDLL(driver), "status")
        self.status.value = 0
        ring = np.frombuffer(self._page, np.uint8).ctypes.data
        stream = _link.Stream(driver, 0, 0, _link.Role.ONLINE, self.gate, ring + 2048)
        self.residence = _link.Residence(stream, ring, idle, stay)
        wanted_until = self.gate.page.address + self.gate.page.wanted_until_offset
        addresses = ring, wanted_until, ring + 2048 + _link.LAUNCHES_OFFSET
        self._home = Home(self.residence, None, 4, new_barrier(HOST), addresses)
        self.port = _link.Port(stream, 0, 0, 0, 0, 0)

    def tenant(self, is_faulty=False):
        """Returns what runs a batch of some lengths through a port, and checks it."""
        program, bucket = CASE.program(), Bucket(64)
        lowered, first = on_host(program, "fp16", 64)
        ports = [first, Port(Span.of(program), bucket, Budget(HOST, None).block(2**16))]
        kernel = Persistent.of(program, lowered._layout, lowered.weights, HOST)
        launch = kernel.resident(bucket, [port.pinned for port in ports], self._home)
        start = partial(setattr, self.status, "value", 700) if is_faulty else launch
        graph = ctypes.CFUNCTYPE(None)(lambda: self._kept.append(self._gpu.submit(start)))
        self._kept += graph, kernel, ports
        handle = ctypes.cast(graph, ctypes.c_void_p).value

        def run(lengths=(5,), port=0):
            execute = partial(order, self.residence, handle, port, bucket_size(sum(lengths)))
            rows = ports[port].runner(bucket, True, execute)(CASE.batch(lengths), None)[0]
            op_table.assert_rows_match(rows, CASE, lengths, "fp16")

        return run

    def await_leaving(self):
        deadline = time.monotonic() + LONG / 2
        while self.residence.is_occupied:
            assert time.monotonic() < deadline
            time.sleep(0.002)


@pytest.fixture
def rig(driver, monkeypatch):
    use_model(monkeypatch, blocks=4)
    rigs = []
    with ThreadPoolExecutor(1) as gpu:
        yield lambda idle=LONG, stay=LONG: rigs.append(Rig(driver, gpu, idle, stay)) or rigs[-1]
        for each in rigs:
            with each.residence:
                gpu.submit(int).result()


def test_one_launch_serves_batches_of_any_size_until_it_is_evicted(rig):
    rig = rig()
    run, shapes = rig.tenant(), [(64,), (3,), (17, 9), (1,) * 35]
    for port, lengths in enumerate(shapes):
        run(lengths, port % 2)
    assert rig.residence.launches < rig.residence.orders == len(shapes)
    with rig.residence:
        rig.await_leaving()
        with pytest.raises(DeclinedError):
            run()
    run()


def test_it_leaves_when_idle_and_comes_back(rig):
    rig = rig(idle=0.01)
    run = rig.tenant()
    for count in (1, 2):
        run()
        rig.await_leaving()
        assert rig.residence.launches == count


def test_no_order_is_lost_when_it_leaves_after_each(rig):
    rig = rig(stay=0)
    run = rig.tenant()

    def ask(port):
        done = 0
        while done < 6:
            try:
                run((4 + port, done + 1), port)
                done += 1
            except DeclinedError:  # the other had the turn
                continue

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(ask, range(2)))
    assert rig.residence.launches == rig.residence.orders == 12


def test_it_leaves_by_itself_for_a_guest(rig):
    rig = rig()
    run = rig.tenant()
    run()
    rig.gate.page.want(time.monotonic() + LONG)
    rig.await_leaving()
    with pytest.raises(DeclinedError, match="a guest"):
        run()


def test_another_model_has_to_wait_until_it_has_left(rig):
    rig = rig()
    first, second = rig.tenant(), rig.tenant()
    first()
    with pytest.raises(DeclinedError, match="another model"):
        second()
    with rig.residence:
        rig.await_leaving()
    second()


def test_it_leaves_for_any_other_online_batch(rig):
    rig, graph = rig(), ctypes.CFUNCTYPE(None)(lambda: None)
    rig.tenant()()
    rig.port.run(ctypes.cast(graph, ctypes.c_void_p).value, 0, 0)
    rig.await_leaving()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_keeps_off_the_ring(rig):
    rig = rig()
    run = rig.tenant()
    run()
    if not (child := os.fork()):
        try:
            with suppress(DeclinedError):
                run()
            rig.residence.__enter__()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    run((7, 2))
    assert (rig.residence.launches, rig.residence.orders) == (1, 2)


def test_a_race_that_is_declined_is_held_later():
    outcomes = [DeclinedError(), DeclinedError(), lambda *_: "resident"]
    runner = once_settled(Mock(side_effect=outcomes), lambda *_: "graph")
    assert [runner(None, None) for _ in range(3)] == ["graph", "resident", "resident"]


def test_a_fault_is_an_error_and_ends_the_mode(rig):
    run = rig().tenant(is_faulty=True)
    with pytest.raises(RuntimeError, match="an illegal address"):
        run()
    with pytest.raises(DeclinedError):
        run()
