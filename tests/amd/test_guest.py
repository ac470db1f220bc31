"""The real guest library and command, in processes whose AMD driver is a fake."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.errors import InputError
from crosslane.preemption._gate import Gate, gate_path
from crosslane.preemption.amd import guest_setup
from crosslane.preemption.amd.naming import gate_uuid
from crosslane.preemption.amd.topology import Gpu
from tests.preemption.fakes.remote import Remote
from tests.preemption.test_guest import eventually, one_warning, serve

ROOT = Path(__file__).parents[2]
A, B = 11, 22  # the ids of two MI300X
OFFLINE = [sys.executable, "-m", "tests.amd.fakes.machine", "offline"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("kfd") / "libkfd.so", ROOT / "tests/amd/fakes/kfd.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source, "-ldl"], check=True)
    return path


@pytest.fixture
def uuids(tmp_path, library, monkeypatch):
    """Makes the machine. Its PCI domain is one that no other has."""
    domain = 0x10000 + int.from_bytes(os.urandom(3))
    for gpu in (A, B):
        node = tmp_path / f"nodes/{gpu}"
        node.mkdir(parents=True)
        (node / "gpu_id").write_text(f"{gpu}\n")
        (node / "properties").write_text(
            f"simd_count 1216\nsimd_per_cu 4\nlocation_id {gpu << 8 | 3 << 3 | 1}\n"
            f"domain {domain}\nnum_cp_queues 24\nnum_xcc 8\nmax_engine_clk_ccompute 1\n"
        )
    (tmp_path / "kfd").touch()
    shutil.copy(library, tmp_path)
    monkeypatch.setattr(guest_setup, "DEVICE", str(tmp_path / "kfd"))
    monkeypatch.setattr(guest_setup, "LIVE_NODES", tmp_path / "nodes")
    monkeypatch.delenv("GPU_MAX_HW_QUEUES", raising=False)
    monkeypatch.setenv("FAKE_AMD", str(tmp_path))
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "libkfd.so"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    made = {gpu: gate_uuid(domain, gpu, 3) for gpu in (A, B)}
    yield made
    for uuid in made.values():
        Path(gate_path(uuid)).unlink(missing_ok=True)


@pytest.fixture
def start(uuids):
    """Starts a program: with the command's variables, or under `prefix`."""

    def start(prefix=None):
        env = os.environ | (guest_setup.amd_variables(None) if prefix is None else {})
        return stack.enter_context(Remote("tests.amd.fakes.program", prefix=prefix or (), env=env))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def hold(uuids):
    """Keeps a gate up while a guest answers, with lease upon lease."""

    def hold(gpu, guest, expression):
        page = serve(uuids[gpu]).page
        ticket = page.raise_(time.monotonic())
        guest.send(expression)
        while not guest.answers_within(0.01):
            older, ticket = ticket, page.raise_(time.monotonic())
            page.lower(older, time.monotonic(), 0)
        page.lower(ticket, time.monotonic(), 0)
        return guest.answer()

    return hold


def never_suspended(guest, hold):
    return hold(A, guest, "time.sleep(0.2) or kfd['suspends']") == 0


def test_the_command_makes_a_guest_of_a_program_that_knows_nothing_of_it(start, hold, uuids):
    guest = start([*OFFLINE, "--"])
    assert guest("'crosslane' in sys.modules, threads()") == (False, 0)
    assert guest(f"start({A}, {B}, {A})") == [0, 1, 2]
    gate = Gate(gate_path(uuids[A]))
    eventually(lambda: gate.page.is_wanted(time.monotonic()))
    assert hold(A, guest, f"suspends(0, 2) and suspends(0, 2, kfd.create({A}))")
    assert hold(B, guest, "suspends(1)")
    assert guest("suspends(), threads()") == (True, 1)
    assert guest(f"open_lanes({uuids[A]})") == 1  # so that it never suspends itself
    assert guest.finish() == ""


def test_a_block_resumes_everything_as_it_ends(start, hold):
    guest = start(())
    guest(f"start({A})")
    for _ in range(2):
        assert never_suspended(guest, hold)
        assert hold(A, guest, "enter() or suspends(0)")
        left = "suspends(0) and blocks.close() or (kfd.suspended(), kfd['debugged'])"
        assert hold(A, guest, left) == ([], 0)
        guest("kfd.__setitem__('suspends', 0)")
    assert guest.finish() == ""


def test_the_runtime_may_start_late_and_end_early(start, hold):
    guest = start(())
    guest("enter() or kfd.open(HOME / 'kfd') and until(lambda: kfd['debugged'])")
    assert guest("set_runtime(True), set_runtime(False), set_runtime(True)") == (True,) * 3
    assert hold(A, guest, f"suspends(kfd.create({A}))")
    assert guest.finish() == ""


def test_the_watcher_needs_no_gil(start, hold):
    guest = start(())
    guest("enter() or start()")
    assert hold(A, guest, f"suspends_under_the_gil({A})") == [0]


def test_a_guest_outlives_its_server(start, uuids):
    guest, page = start(), Gate(gate_path(uuids[A])).page
    guest(f"start({A})")
    eventually(lambda: page.raise_(time.monotonic()) and guest("kfd['suspends']"))
    assert guest("suspends()")
    eventually(lambda: page.word == 0)


def test_an_exit_while_suspended_ends_the_session(start, hold):
    guest = start()
    assert hold(A, guest, f"suspends(*start({A}))")
    assert hold(A, guest, f"in_a_child(lambda: suspends(*start({A})))") == 0
    assert guest.finish() == ""  # the fake complains at exit if it is still debugged


def test_a_child_of_a_block_has_its_own_queues_and_leaves_its_parents(start, hold):
    guest = start(())
    assert hold(A, guest, f"enter() or suspends(*start({A}))")
    assert guest("in_a_child(lambda: time.sleep(0.1) or not kfd['debugged'])") == 0
    assert hold(A, guest, f"in_a_child(lambda: suspends(*start({A}, {A}))), suspends(0)") == (0, 1)
    assert guest.finish() == ""


def test_a_gpu_with_the_processs_own_lanes_is_spared(start, hold, uuids):
    guest = start(())
    assert hold(A, guest, f"enter() or start({A}, {B}) and suspends(0)")
    assert guest(f"open_lanes({uuids[A]}), kfd.suspended()") == (0.1, [])
    guest("kfd.__setitem__('suspends', 0)")
    assert never_suspended(guest, hold)
    assert hold(B, guest, "suspends(1)")
    assert "online lanes" in one_warning(guest)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("minor", 12, "KFD 1.12 cannot suspend queues"),
        ("debugged", 1, "a GPU debugger is attached"),
        ("no_scheduler", 1, "hardware scheduling is off"),
        ("no_debug_vmid", 1, "already has a guest or a debugger"),
        ("broken", 1, "could not suspend the queues: Input/output error"),
    ],
)
def test_a_driver_that_cannot_help_gets_one_warning(start, hold, name, value, cause):
    guest = start()
    guest(f"kfd.__setitem__({name!r}, {value}) or start({A})")
    eventually(lambda: hold(A, guest, "time.sleep(0.05) or 1") and guest.errors)
    assert never_suspended(guest, hold)
    assert cause in one_warning(guest)


def test_a_reserved_guest_is_confined_and_never_suspended(start, hold):
    guest = start([*OFFLINE, "--reserve", "0.5", "--"])
    assert guest("os.environ['GPU_MAX_HW_QUEUES']") == "3"
    guest(f"start(*[{A}] * 12), kfd.create({A}, 1), until(lambda: kfd.queues[11].units)")
    assert guest("[queue.units for queue in kfd.queues[:13]]") == [152] * 12 + [0]
    assert never_suspended(guest, hold)
    assert guest.errors == ""
    guest(f"kfd.create({A}), until(lambda: kfd.queues[13].units)")
    assert "reserved GPU queue slots" in one_warning(guest)


def test_a_share_out_of_range_is_refused(uuids):
    result = subprocess.run([*OFFLINE, "--reserve", "0.9", "true"], capture_output=True, text=True)
    assert result.returncode
    assert "--reserve must be a number from 0.01 to 0.5" in result.stderr


def test_the_cap_never_raises_a_programs_queues(uuids, monkeypatch):
    assert guest_setup.amd_variables(0.1)["GPU_MAX_HW_QUEUES"] == "4"
    for asked, given_ in [("2", "2"), ("16", "6"), ("many", "4")]:
        monkeypatch.setenv("GPU_MAX_HW_QUEUES", asked)
        assert guest_setup.amd_variables(0.1)["GPU_MAX_HW_QUEUES"] == given_


def test_without_an_amd_gpu_nothing_is_set(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(guest_setup, "LIVE_NODES", tmp_path / "none")
    assert (guest_setup.amd_variables(None), caplog.text) == ({}, "")
    assert guest_setup.amd_variables(0.1) == {}
    assert "--reserve is ignored" in caplog.text


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(2, 60), st.sampled_from([1, 4, 8]), st.booleans(), st.floats(0.01, 0.5))
def test_a_reserve_is_rounded_up_to_whole_steps(steps, xccs, has_pairs, share):
    step, target = xccs * (1 + has_pairs), "gfx1201" if has_pairs else "gfx942"
    gpu = Gpu(2, A, target, compute_units=steps * step, xccs=xccs, slots_per_xcc=24)
    units, slots = guest_setup.allowance(gpu, share)
    assert units > 0 == units % step
    assert -1e-6 <= (1 - share) * steps - units / step < 1
    assert -1e-6 <= (1 - share) * 24 - slots < 1


@pytest.mark.parametrize(
    ("target", "units", "cause"),
    [("gfx1036", 2, "too few compute"), (None, None, "does not count"), ("gfx1100", 96, "RDNA 3")],
)
def test_a_gpu_that_cannot_be_reserved_yields_or_if_alone_is_refused(
    uuids, monkeypatch, caplog, target, units, cause
):
    gpus = [Gpu(1, 7, target, "0000:07:00.0", units, 1, 8), *guest_setup.find_gpus()]
    monkeypatch.setattr(guest_setup, "find_gpus", lambda: gpus)
    variables = guest_setup.amd_variables(0.5)
    words = variables["CROSSLANE_AMD_GPUS"].split()
    assert (words[1:4], words[5:8]) == (["7", "0", "0"], [str(A), "152", "12"])
    assert variables["GPU_MAX_HW_QUEUES"] == "3"
    (warning,) = caplog.messages
    assert "0000:07:00.0" in warning
    assert cause in warning
    del gpus[1:]
    with pytest.raises(InputError, match=f"{cause}.*leave out --reserve"):
        guest_setup.amd_variables(0.5)


def test_the_latency_command_times_one_call_each_way(start):
    guest = start(())
    assert "has not opened" in guest("measure()")
    assert "no GPU queues" in guest("start() or measure()")
    assert guest(f"kfd.create({A}), kfd.create({A}), measure('--rounds', '3')") == (0, 1, None)
    assert guest("kfd['suspends'], kfd['resumes'], kfd.suspended()") == (6, 6, [])
    assert "refused" in guest("setattr(kfd.queues[1], 'failures', 1) or measure()")
    assert guest("kfd.suspended(), sys.stdout.flush()") == ([], None)
    rows = [line.strip("| ").split(" | ") for line in guest.finish().splitlines()[-4:]]
    calls = [[state, "2", call] for state in ("idle", "busy") for call in ("suspend", "resume")]
    assert [row[:3] for row in rows] == calls
    assert all(0 <= float(p50) <= float(p99) <= float(most) for *_, p50, p99, most in rows)
