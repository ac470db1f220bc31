"""Which devices are opened, and which CPUs serve them, on made-up machines."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from crosslane import backends
from crosslane.backends import Device, open_backends
from crosslane.backends.cpu import topology
from crosslane.backends.cpu.backend import CpuBackend
from tests.backends.test_cpu_threads import ENCODER, thread_ids, tree, wait_until_asleep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses affinity masks")


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1, 8)))
    nodes = {"node0": "0-3", "node1": "4-7", "node2": "8-11", "node3": ""}
    cards = {"0000:17:00.0": "0", "0000:ca:00.0": "1", "0000:00:05.0": "-1"}
    tree(tmp_path / "sys/devices/system/node", {f"{n}/cpulist": t for n, t in nodes.items()})
    tree(tmp_path / "sys/bus/pci/devices", {f"{c}/numa_node": t for c, t in cards.items()})
    return tmp_path


@pytest.fixture
def gpus(two_sockets, monkeypatch):
    """`gpus(node, ...)` puts a GPU on each of those nodes."""
    monkeypatch.setattr(topology, "cpus_near", partial(topology.cpus_near, root=two_sockets))
    monkeypatch.setattr(
        backends,
        "_open",
        lambda gpu, precision, *_: SimpleNamespace(device=gpu.name, precision=precision),
    )

    def install(*nodes, broken=()):
        found = [
            Device(
                f"cuda:{i}", "", "", ("fp16", "fp32"), 1, (node,), None, "x" * (i in broken) or None
            )
            for i, node in enumerate(nodes)
        ]
        monkeypatch.setattr(backends, "find_gpus", lambda: found)

    return install


def test_a_cards_node_is_read(two_sockets):
    addresses = ["0000:17:00.0", "0000:ca:00.0", "0000:00:05.0", "0000:ff:00.0"]
    assert [topology.pci_nodes(a, two_sockets) for a in addresses] == [(0,), (1,), (), ()]


@pytest.mark.parametrize(
    ("nodes", "cpus"),
    [([0], (1, 2, 3)), ([1], (4, 5, 6, 7)), ([0, 1], ()), ([2], ()), ([3], ()), ([], ())],
)
def test_the_cpus_near_a_node_are_allowed_ones(two_sockets, nodes, cpus):
    assert topology.cpus_near(nodes, two_sockets) == cpus


def test_auto_opens_every_usable_gpu_and_the_cpu_beside_them(gpus):
    gpus(1, 0, 1, broken=[1])
    *cards, cpu = open_backends()
    assert [card.device for card in cards] == ["cuda:0", "cuda:2"]
    assert cpu.cpus == (4, 5, 6, 7)
    assert "4 threads" in cpu.hardware


def test_the_cpu_is_not_confined_when_that_would_not_fit(gpus):
    gpus(0, 1)
    assert open_backends()[-1].cpus == ()
    assert open_backends("cpu")[-1].cpus == ()
    assert open_backends("cpu,cuda:1", threads=5)[-1].cpus == ()
    assert open_backends("cpu,cuda:1", threads=2)[-1].cpus == (4, 5, 6, 7)


def test_the_cpu_stands_in_with_a_precision_that_it_has(gpus):
    gpus(0)
    own = open_backends("cpu")[0].precision
    assert [b.precision for b in open_backends(precision="fp16")] == ["fp16", own]
    assert [b.precision for b in open_backends("cpu, cuda,cuda:0", "fp32")] == ["fp32", "fp32"]
    assert [b.device for b in open_backends(precision="int8")] == ["cpu"]


def test_a_thread_visits_a_node_and_comes_back():
    allowed = os.sched_getaffinity(0)
    with topology.running_on([max(allowed)]):
        assert os.sched_getaffinity(0) == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed


def test_a_pool_that_is_smaller_than_its_node_stays_on_it():
    here = max(os.sched_getaffinity(0))
    node = (here, 1020, 1021, 1022)  # the others are not this process's to use
    before = thread_ids()
    lane = CpuBackend("fp32", 3, cpus=node).compile(ENCODER.program())
    lane.run(ENCODER.batch((64,) * 3))
    workers = thread_ids() - before
    wait_until_asleep(workers)
    assert [os.sched_getaffinity(worker) for worker in workers] == [{here}] * 2
