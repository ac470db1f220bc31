"""`crosslane queues`, on saved folders and on a stand-in for /sys."""

import errno
import gzip
import json
import shutil
from pathlib import Path

import pytest

from crosslane.preemption.amd import sources
from tests.amd.dump_writer import Card, Work, hqds, mqds, save, write_topology
from tests.cli.conftest import cli  # noqa: F401

MIRROR = {"dumps": "kernel/debug/kfd", "nodes": "class/kfd/kfd/topology/nodes"}


@pytest.fixture
def queues(request):
    run = request.getfixturevalue("cli")
    return lambda *arguments: run("queues", *arguments)


@pytest.fixture
def report(queues):
    def run(*arguments):
        outcome = queues("--json", *arguments)
        assert outcome.status == 0, outcome.err
        assert queues(*arguments).status == 0
        return json.loads(outcome.out)

    return run


@pytest.fixture
def machine():
    busy = Card()
    works = [Work(busy, 0), Work(busy, 1, kind="SDMA"), Work(busy, 2, pid=200, priority=15)]
    busy.load(works[0])
    busy.load(works[2])
    return [busy, Card(3, 0xB)], works


@pytest.fixture
def deny(monkeypatch):
    """Modes would not stop root."""

    def deny(folder, real=Path.open):
        def refusing(path, *arguments, **named):
            if path.is_relative_to(folder):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return real(path, *arguments, **named)

        monkeypatch.setattr(Path, "open", refusing)

    return deny


def headline(report):
    return [report["totals"][k] for k in ("compute_queues", "active_cp_slots", "active_hiq")]


def kinds(part):
    return [note["kind"] for note in part["notes"]]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        MIRROR,
        {part: f"host/sys/{path}" for part, path in MIRROR.items()},
        {"dumps": "kfd", "nodes": "nodes"},
        {"nodes": "."},
    ],
)
def test_layouts(report, tmp_path, machine, layout):
    (tmp_path / "loop").symlink_to(tmp_path)
    found = report("--root", save(tmp_path, *machine, **layout))
    assert (found["version"], headline(found), found["notes"]) == (1, [2, 4, 4], [])
    assert [gpu["target"] for gpu in found["gpus"]] == ["gfx942"] * 2


@pytest.mark.parametrize(
    "store",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"$ sudo cat it\n{text.strip()}".encode("utf-8-sig"),
    ],
)
def test_ways_to_store_a_dump(report, tmp_path, machine, store):
    (tmp_path / "run1_MQDS.txt").write_bytes(store(mqds(machine[1])))
    (tmp_path / "hqds.gz").write_bytes(store(hqds(machine[0])))
    (tmp_path / "._hqds.gz").write_bytes(b"\0")
    assert headline(report("--root", ".")) == [2, 4, 4]


@pytest.mark.parametrize(
    ("lost", "expected", "slots"),
    [
        (["topology"], [2, 4, 4], 16),
        (["mqds"], [None, 4, 4], 16),
        (["hqds"], [2, None, None], 16),
        (["mqds", "hqds"], [None, None, None], 16),
        (["topology", "hqds"], [2, None, None], None),
        (["topology", "mqds"], [None, 4, 4], 16),
    ],
)
def test_what_was_not_saved_is_null(report, tmp_path, machine, lost, expected, slots):
    save(tmp_path, *machine)
    for part in lost:
        (shutil.rmtree if part == "topology" else Path.unlink)(tmp_path / part)
    found = report("--root", ".")
    assert (headline(found), found["totals"]["cp_slots"]) == (expected, slots)
    assert kinds(found) == [f"no_{part}" for part in lost]
    assert found["totals"]["inferred"] == ["cp_slots"] * bool(slots and "hqds" in lost)
    assert (found["gpus"][0]["processes"] is None) == ("mqds" in lost)


def test_without_gpu_id_files(report, tmp_path, machine):
    write_topology(save(tmp_path, *machine, nodes=None) / "nodes", machine[0], ids=False)
    gpu = report("--root", ".")["gpus"][0]
    assert (gpu["gpu_id"], gpu["target"], gpu["inferred"][0]) == (0xA1B2, "gfx942", "target")
    (tmp_path / "hqds").unlink()
    found = report("--root", ".")
    assert [gpu["counts"]["compute_queues"] for gpu in found["gpus"]] == [None, None, 2]
    assert "unmatched" in kinds(found)
    shutil.rmtree(tmp_path / "nodes/3")
    (gpu,) = report("--root", ".")["gpus"]
    assert (gpu["counts"]["compute_queues"], gpu["inferred"]) == (2, ["gpu_id"])


def test_two_dumps_of_a_kind_are_paired_by_name_or_need_a_choice(queues, report, tmp_path, machine):
    save(tmp_path / "saved", *machine)
    (tmp_path / "saved/hqds_later").write_text(hqds([Card(), Card(3, 0xB)]))
    found = report("--root", "saved")
    assert (headline(found), kinds(found)) == ([2, 4, 4], ["unread"])
    assert "not read: saved/hqds_later." in found["notes"][0]["text"]
    (tmp_path / "saved/mqds").rename(tmp_path / "saved/mqds_later")
    assert headline(report("--root", "saved")) == [2, 0, 4]
    (tmp_path / "saved/mqds_later").rename(tmp_path / "saved/mqds_other")
    assert "(hqds, hqds_later); choose one, as in --hqds hqds" in queues("--root", "saved").refusal
    assert headline(report("--root", "saved", "--hqds", "hqds_later")) == [2, 0, 4]
    assert headline(report("--hqds", "saved/hqds")) == [None, 4, 4]


def test_of_several_topologies_none_is_joined_to_the_dumps(queues, report, tmp_path, machine):
    for name in ("one", "two"):
        write_topology(tmp_path / name, [Card(7, 0xC)])
    assert "more than one topology (one, two)" in queues("--root", ".").refusal
    found = report("--root", save(Path(), *machine, dumps="dumps", nodes=None))
    assert (headline(found), kinds(found)) == ([2, 4, 4], ["no_topology", "unread"])
    assert "not read: one, two." in found["notes"][1]["text"]


def test_every_difference_is_accounted_for(report, tmp_path):
    card = Card()
    moved, gone, dead = Work(card, 0), Work(card, 1), Work(card, 2)
    card.load(Work(card, 0, priority=3), [0, 0, 1])
    card.load(gone, active=False)
    card.load(dead)
    heir = Work(card, 2, ring=0x1000)  # has the dead queue's descriptor
    (gpu,) = report("--root", save(tmp_path, [card], [moved, gone, heir]))["gpus"]
    assert kinds(gpu) == ["unbalanced", "absent", "doubled", "unowned", "priority", "stale"]
    assert gpu["notes"][0]["text"] == (
        "3 compute queues x 2 XCCs - 4 absent + 1 doubled + 2 unowned = 5 active slots."
    )
    assert [len(queue["slots"]) for queue in gpu["unowned_queues"]] == [2]
    assert [xcc["free_cp_slots"] for xcc in gpu["xccs"]] == [1, 2]


@pytest.mark.parametrize(
    ("number", "notes"), [(4, ["balanced"]), (5, ["oversubscribed", "unbalanced", "absent"])]
)
def test_oversubscription(report, tmp_path, number, notes):
    card = Card()
    works = [Work(card, n) for n in range(number)]
    for work in works[:4]:
        card.load(work)
    assert kinds(report("--root", save(tmp_path, [card], works))["gpus"][0]) == notes


def test_a_stopped_gpus_slots_are_unknown(report, tmp_path):
    found = report("--root", save(tmp_path, [Card(), Card(3, 0xB, stopped=True)], []))
    assert headline(found) == [0, None, None]
    assert [kinds(gpu) for gpu in found["gpus"]] == [[], ["stopped"]]


def test_an_emptied_mqds_is_suspected(report, tmp_path, machine):
    found = report("--root", save(tmp_path, machine[0], []))
    assert (kinds(found), kinds(found["gpus"][0])) == (["empty_mqds"], ["unbalanced", "unowned"])


def test_text_of_eight_xccs_fits_80_columns(queues, tmp_path):
    card = Card(xccs=8)
    card.load(work := Work(card, 0, pid=4194304, priority=10), range(7))
    lines = queues("--root", save(Path(), [card], [work])).out.splitlines()
    assert max(map(len, lines)) <= 80
    assert "GPU a1b2: node 2, gfx942, 304 CUs, 8 XCCs, 0001:c1:00.2" in lines
    assert "    priority 10 (medium pipe) " + "  0.2" * 7 + "    - *" in lines
    assert lines[-1] == "* is inferred, not read."


def test_live(queues, report, tmp_path, machine, monkeypatch, deny):
    monkeypatch.setattr(sources, "SYS", tmp_path)
    assert "no AMD GPU" in queues().refusal
    write_topology(tmp_path / MIRROR["nodes"], machine[0])
    assert "sudo mount -t debugfs" in queues().refusal
    save(tmp_path, *machine, dumps=MIRROR["dumps"], nodes=None)
    assert headline(report()) == [2, 4, 4]
    deny(tmp_path / MIRROR["nodes"] / "3")
    found = report()
    assert (headline(found), kinds(found)) == ([2, 4, 4], ["denied"])
    deny(tmp_path / "kernel")
    assert "use sudo" in queues().refusal


def test_bad_folders(queues, tmp_path, machine, monkeypatch, deny):
    assert "holds no file with mqds or hqds" in queues("--root", ".").refusal
    assert "cannot read nowhere" in queues("--root", "nowhere").refusal
    write_topology(tmp_path / "cpu", [])
    assert "no AMD GPU" in queues("--root", "cpu").refusal
    saved = save(tmp_path / "saved", *machine)
    assert "is not a folder" in queues("--root", "saved/mqds").refusal
    (saved / "topology/nodes/2/gpu_id").write_text("77\n")
    assert "differ on node 2's id" in queues("--root", saved).refusal
    (saved / "hqds").write_bytes(gzip.compress(hqds(machine[0]).encode())[:-20])
    assert "hqds is cut off" in queues("--root", saved).refusal
    deny(saved / "mqds")
    assert "mqds; use sudo, or chown" in queues("--root", saved).refusal
    monkeypatch.setattr(sources, "MOST_FOLDERS", 2)
    assert "over 2 folders" in queues("--root", saved).refusal
