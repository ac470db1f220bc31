"""The readers of KFD's text: what was written comes back, and no cut passes for a whole."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.errors import InputError
from crosslane.preemption.amd.census import take_census
from crosslane.preemption.amd.dumps import parse_hqds, parse_mqds
from crosslane.preemption.amd.sources import Sources
from crosslane.preemption.amd.topology import Gpu, Topology, read_topology
from tests.amd.dump_writer import Card, Work, hqds, mqds, write_topology

PATHS = {name: Path(name) for name in ("topology", "mqds", "hqds")}


def census(software=None, hardware=None, topology=None):
    queues = None if software is None else parse_mqds(software, "mqds")
    nodes = None if hardware is None else parse_hqds(hardware, "hqds")
    return take_census(Sources(PATHS, topology, queues, nodes))


def accepted_cuts(text, read):
    """The lengths at which a cut is not refused. The last newline holds nothing."""
    accepted, messages = set(), set()
    for length in range(len(text) - 1):
        try:
            read(text[:length])
            accepted.add(length + (text[length] == "\n"))
        except InputError as error:
            messages.add(str(error))
    assert all("cut off" in message and "save" in message for message in messages)
    return accepted


@st.composite
def machines(draw):
    small = st.integers(1, 3)
    cards = [Card(2 + n, 0xA0 + n, draw(small), draw(small), 4) for n in range(draw(small))]
    works, places = [], {}
    for number in range(draw(st.integers(0, 4))):
        card, kind = draw(st.sampled_from(cards)), draw(st.sampled_from(["Compute", "SDMA"]))
        works.append(Work(card, number, draw(small), draw(st.integers(0, 15)), kind))
        if kind == "Compute":
            active = draw(st.booleans())
            held = card.load(
                works[-1], sorted(draw(st.sets(st.integers(0, card.xccs - 1)))), active
            )
            places[number] = held if active else []
    return cards, works, places


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(machines(), st.booleans())
def test_a_machine_comes_back_from_its_dumps(machine, dkms):
    cards, works, places = machine
    found = census(mqds(works, dkms), hqds(cards))
    assert found.totals.compute_queues == len(places)
    assert found.totals.sdma_queues == len(works) - len(places)
    assert found.totals.active_cp_slots == sum(map(len, places.values()))
    assert found.totals.active_hiq == sum(card.xccs for card in cards)
    for card, gpu in zip(cards, found.gpus, strict=True):
        assert [
            (process.pid, queue.priority, [(s.xcc, s.pipe, s.queue) for s in queue.slots])
            for process in gpu.processes
            for queue in process.queues
            if queue.kind == "compute"
        ] == [
            (work.pid, work.priority, places[work.number])
            for work in sorted(works, key=lambda work: work.pid)
            if work.card is card and work.kind == "Compute"
        ]
        counts = gpu.counts
        assert counts.active_cp_slots == gpu.balance.expected - gpu.balance.absent
        assert counts.active_cp_slots + counts.stale_cp_slots == len(card.loaded)
        assert counts.active_cp_slots + counts.free_cp_slots == card.xccs * card.pipes * 4


def test_every_cut_of_mqds_is_refused_but_between_queues():
    card = Card(xccs=1)
    text = mqds([Work(card, 0, kind="SDMA"), Work(card, 1, pid=5)])
    second = text.index("Process 5")
    edges = {0, text.index("  SDMA"), second, text.index("  Compute")}
    assert accepted_cuts(text, census) == edges


def test_a_cut_between_a_queues_blocks_is_told_by_any_other_witness():
    card = Card(xccs=3)
    one, two = mqds([Work(card, 0)]), mqds([Work(card, 0), Work(card, 1)])
    copying = mqds([Work(card, 0), Work(card, 1, kind="SDMA")])

    def cut(text):
        return text[: text.rindex("    00000000:")]

    for arguments in (
        [cut(two)],
        [cut(copying)],
        [cut(one), hqds([card])],
        [cut(one), None, Topology((Gpu(2, card.gpu_id, xccs=3),))],
    ):
        with pytest.raises(InputError, match="cut off"):
            census(*arguments)
    assert census(cut(one)).gpus[0].inferred == ("xcc_count",)


def test_every_cut_of_hqds_is_refused_beside_the_topology(tmp_path):
    cards = [Card(xccs=1, pipes=1, per_pipe=1), Card(3, 0xB, stopped=True)]
    write_topology(tmp_path, cards)
    topology = read_topology(tmp_path)
    assert not accepted_cuts(hqds(cards), lambda text: census(None, text, topology))


def test_alone_hqds_hides_only_a_cut_after_an_engine_of_the_first_gpu():
    text = hqds([Card(), Card(3, 0xB)])
    accepted = set()
    for at in (at for at in range(len(text)) if text[at - 1] == "\n"):
        try:
            census(None, text[:at])
            accepted.add(at)
        except InputError:
            pass
    assert accepted == {text.index("  SDMA Engine 1"), text.index("Node 3")}


def test_the_topology_vouches_for_gpus_that_differ(tmp_path):
    cards = [Card(), Card(3, 0xB, engines=1)]
    write_topology(tmp_path, cards)
    assert census(None, hqds(cards), read_topology(tmp_path)).totals.cp_slots == 16


def test_the_topology_comes_back_and_every_cut_loses_nothing_or_is_refused(tmp_path):
    write_topology(tmp_path, [Card(10, 7, xccs=8), Card()])
    whole = read_topology(tmp_path)
    assert whole.gpus == (
        Gpu(2, 0xA1B2, "gfx942", "0001:c1:00.2", 76, 2, 4, 4),
        Gpu(10, 7, "gfx942", "0001:c1:01.2", 304, 8, 4, 4),
    )
    path = tmp_path / "2/properties"
    text = path.read_text()

    def read(part):
        path.write_text(part)
        assert read_topology(tmp_path) == whole

    assert min(accepted_cuts(text, read)) > text.rindex(" ")


def test_older_kernels_and_rare_lines():
    card = Card(xccs=1)
    card.load(work := Work(card, 0))
    software = mqds([work])
    software += software.partition("\n")[2].replace("Compute queue", "DIQ")
    software += "  Bad user queue type 5 on device a1b2\n  Weird: Queue node with neither\n"
    found = census(software, hqds([card]).replace("Inst 0, ", ""))
    assert [q.kind for q in found.gpus[0].processes[0].queues] == ["compute", "diq", "unknown"]
    assert (found.totals.compute_queues, found.totals.active_cp_slots) == (1, 1)


@pytest.mark.parametrize(
    ("software", "hardware", "message"),
    [
        (hqds([Card()]), None, "not this kind of dump"),
        ("cat: mqds: Permission denied\n", None, "Permission denied.*as root"),
        (mqds([Work(Card(), 0)]) * 2, None, "a queue twice"),
        (None, hqds([Card()]) * 2, "a GPU twice"),
        (mqds([Work(Card(3, 0xB), 0)]), hqds([Card()]), "only mqds has GPU b"),
    ],
    ids=["swapped", "an error", "mqds twice", "hqds twice", "two machines"],
)
def test_what_is_not_one_dump_of_one_machine_is_refused(software, hardware, message):
    with pytest.raises(InputError, match=message):
        census(software, hardware)
