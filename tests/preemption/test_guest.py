"""The real guest library, in processes whose driver and CUPTI are stand-ins."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from crosslane.preemption import guest_setup
from crosslane.preemption._gate import Gate, gate_path
from crosslane.preemption.guest import is_guest, offline
from tests.preemption.fakes.remote import OFFLINE, PATIENCE, Remote, under_a_hold

FAKES = Path(__file__).with_name("fakes")
KERNELS = ["cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"]
GATED, UNGATED = ["wait 7", "launch 7"], ["launch 7"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder for each library, so that a test chooses which of them the loader finds."""
    root = tmp_path_factory.mktemp("fakes")

    def build(path, source, *flags):
        (root / path).parent.mkdir()
        shared = ["-shared", "-fPIC", f"-Wl,-soname,{Path(path).name}", "-o", root / path]
        subprocess.run(["cc", *shared, FAKES / source, *flags], check=True)

    build("driver/libcuda.so.1", "cuda.c", "-ldl")
    driver = root / "driver/libcuda.so.1"
    build("13/libcupti.so.13", "cupti.c", driver)
    build("12/libcupti.so.12", "cupti.c", driver)
    build("mismatched/libcupti.so.13", "cupti.c", driver, "-DMISMATCHED")
    (root / "empty").mkdir()  # the loader gives up at these, and so never finds a real CUPTI
    for name in ["libcupti.so.13", "libcupti.so.12"]:
        (root / "empty" / name).touch()
    return root


@pytest.fixture
def new_gpu():
    uuids = []
    yield lambda: uuids.append(os.urandom(16)) or uuids[-1]
    for uuid in uuids:
        Path(gate_path(uuid)).unlink(missing_ok=True)


@pytest.fixture
def uuid(new_gpu):
    return new_gpu()


@pytest.fixture
def server(uuid):
    return serve(uuid)


@pytest.fixture
def start(built, uuid):
    """Starts a program, into which the driver loads our library unless told not to."""

    def start(injected=True, cupti=("13",), prefix=(), **variables):
        folders = ":".join(str(built / folder) for folder in ["driver", *cupti, "empty"])
        env = os.environ | {"LD_LIBRARY_PATH": folders} | variables
        if injected:
            env["CUDA_INJECTION64_PATH"] = str(guest_setup.library_path())
        return stack.enter_context(Remote("fake_guest", uuid.hex(), prefix=prefix, env=env))

    with ExitStack() as stack:
        yield start


def serve(uuid):
    gate = Gate(gate_path(uuid))
    gate.serve()
    return gate


def eventually(is_true):
    deadline = time.monotonic() + PATIENCE
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def one_warning(guest):
    (line,) = guest.finish().splitlines()
    return line


def test_every_kind_of_launch_waits_on_its_own_stream(start, server):
    guest = start()
    for function in [*KERNELS, "cuGraphLaunch"]:
        for suffix, default in [("", 1), ("_ptsz", 2)]:
            for stream in [0, 1, 2, 0x7F12_3456_7890]:
                seen = guest(f"launch({stream}, '{function}{suffix}')")
                assert seen == [f"wait {stream or default}", f"launch {stream}"], function + suffix
    assert guest("launch(7, 'cuLaunchHostFunc')") == UNGATED
    assert guest.finish() == ""


def test_the_command_makes_a_guest(start, server):
    guest = start(injected=False, prefix=OFFLINE)
    assert guest("guest.is_guest(), in_a_thread(guest.is_guest)") == (True, True)
    assert guest("launch()") == GATED
    assert guest.finish() == ""


def test_nothing_is_added_to_a_capture(start, server):
    guest = start()
    for _ in ["before the context is set up", "after"]:
        guest("put(capturing=7)")
        assert guest("launch(), replay(1)") == (UNGATED, UNGATED)
        assert guest("launch(0)") == ["launch 0"]  # the driver will not say if this one is in it
        guest("put(capturing=0)")
        assert guest("launch()") == GATED
    assert guest.finish() == ""


def test_a_capture_on_another_stream_is_not_invalidated(start, server):
    guest = start()
    guest("put(capturing=8)")
    assert guest("launch()") == GATED
    for graph in [1, 2]:
        assert guest(f"replay(1, {graph})") == ["wait 7", "record 7", "launch 7", "record 7"]


@pytest.mark.parametrize("injected", [True, False])
def test_exempt_streams_are_left_alone(start, server, injected):
    guest = start(injected)
    streams = "range(2**40, 2**40 + 2000 * 64, 64)"
    guest(f"[guest.exempt(stream) for stream in {streams}]")
    assert guest("loaded_cuptis()") == []
    if not injected:
        guest("enter()")
    assert guest(f"all(launch(s, 'cuGraphLaunch', 1) == [f'launch {{s}}'] for s in {streams})")
    assert guest("launch()") == GATED


def test_exemptions_reach_the_library_of_another_installation(start, server, tmp_path):
    other = shutil.copy(guest_setup.library_path(), tmp_path)
    guest = start(injected=False, CUDA_INJECTION64_PATH=other)
    guest("guest.exempt(8)")
    assert guest("launch(8), launch()") == (["launch 8"], GATED)


def test_a_guest_waits_only_while_there_is_a_server(start, uuid):
    guest = start()
    for _ in range(2):
        eventually(lambda: guest("launch()") == UNGATED)
        server = serve(uuid)
        eventually(lambda: guest("launch()") == GATED)
        del server


def test_the_gate_is_wanted_until_a_while_after_the_last_launch(start, server):
    guest = start()
    guest("cuda.cuInit(0)")
    assert not server.would_suspend()
    launched = time.monotonic()
    guest("launch()")
    eventually(lambda: server.page.is_wanted(launched + 1))
    eventually(lambda: not server.would_suspend())


def test_guests_stop_while_the_gate_is_up(start, uuid):
    with Remote("holder", gate_path(uuid)) as holder:
        holder("None")
        for guest in [start(), start()]:
            guest("launch()")
            assert under_a_hold(holder, guest, "launch()") == (False, GATED)


def test_the_watchdog_lowers_a_killed_holders_gate(start, uuid):
    with Remote("holder", gate_path(uuid)) as holder:
        holder("hold()")
        guest, gate = start(), Gate(gate_path(uuid))
        guest.send("launch()")
        eventually(gate.would_suspend)
        holder.process.kill()
        assert guest.answer() == GATED
        eventually(lambda: gate.page.word == 0)


def test_the_watchdog_outlives_the_block(start, server):
    guest = start(injected=False)
    guest("enter(), launch(), leave()")
    server.page.raise_(time.monotonic())
    eventually(lambda: server.page.word == 0)


def test_each_context_finds_its_own_gpus_gate(start, server, uuid, new_gpu):
    guest, unserved = start(), new_gpu()
    for context, gpu, expected in [(1, uuid, GATED), (2, unserved, UNGATED), (3, uuid, GATED)] * 2:
        guest(f"put(context={context}, uuid={gpu})")
        assert guest("launch()") == expected
    guest("put(context=0)")
    assert guest("launch()") == UNGATED
    assert guest.finish() == ""


def test_a_launch_inside_our_own_call_is_not_gated(start, server):
    assert start()("put(reenter=9) or launch()") == ["launch 9", *GATED]


def test_a_forked_child_has_a_watchdog_of_its_own(start, server):
    guest = start()
    guest("launch()")
    assert guest("in_a_child(lambda: (threads(), launch(), threads()))") == repr((1, GATED, 2))


def test_a_program_may_exit_while_a_thread_launches(start, server):
    guest = start()
    guest("launch(), keep_launching()")
    assert guest.finish() == ""


@pytest.mark.parametrize("function", ["cuMemHostRegister_v2", "cuStreamWaitValue32_v2"])
def test_a_refusal_by_the_driver_leaves_launches_ungated(start, server, function):
    guest = start()
    guest(f"put(failing={function.encode()})")
    assert guest("launch(), launch()") == (UNGATED, UNGATED)
    assert f"{function} failed with error 801" in one_warning(guest)


def test_a_gate_that_others_can_open_is_refused(start, server, uuid):
    Path(gate_path(uuid)).chmod(0o666)
    guest = start()
    assert guest("launch(), launch()") == (UNGATED, UNGATED)
    assert "only this user can open" in one_warning(guest)


def test_a_long_replay_is_warned_of_once(start, server):
    guest = start()
    guest("[(replay(100, graph=1), replay(5000, graph=2), replay(5000, 3)) for _ in range(9)]")
    assert guest("replay(5000, graph=2)") == GATED
    assert "a CUDA graph takes 5.0 ms to replay" in one_warning(guest)


def test_a_graph_that_was_once_short_is_not_timed_again(start, server):
    guest = start()
    guest("replay(9000), replay(9000), replay(1900)")
    assert guest("[replay(9000) for _ in range(5)]") == [GATED] * 5
    assert guest.finish() == ""


def test_a_replay_that_is_still_running_is_not_waited_for(start, server):
    guest = start()
    guest("put(busy=1), replay(5000)")
    assert guest("[replay(5000) for _ in range(5)]") == [GATED] * 5
    guest("put(busy=0), [replay(5000) for _ in range(3)]")
    assert "5.0 ms" in one_warning(guest)


@pytest.mark.parametrize("injected", [True, False])
def test_a_profiler_that_holds_cupti_is_warned_of(start, server, injected):
    guest = start(injected)
    assert guest("profile()") == 0
    step = "launch()" if injected else "(enter(), launch(), leave())[1]"
    assert [guest(step), guest(step)] == [UNGATED, UNGATED]
    assert "a profiler or a debugger holds CUPTI" in one_warning(guest)


@pytest.mark.parametrize(
    ("cupti", "cause"), [([], "was not found"), (["mismatched"], "failed to start with error 15")]
)
def test_the_lack_of_a_cupti_is_warned_of(start, server, cupti, cause):
    guest = start(cupti=cupti, CROSSLANE_CUPTI_PATHS="/absent/libcupti.so.13::")
    assert guest("launch(), launch()") == (UNGATED, UNGATED)
    assert cause in one_warning(guest)


def test_a_loaded_cupti_is_preferred(start, server, built):
    guest, loaded = start(), str(built / "12/libcupti.so.12")
    assert guest(f"load({loaded!r}), launch(), loaded_cuptis()") == (None, GATED, [loaded])


def test_a_cupti_that_does_not_start_is_passed_over(start, server):
    assert start(cupti=["mismatched", "12"])("launch()") == GATED


@pytest.mark.parametrize("prefix", [OFFLINE, []], ids=["command", "block"])
def test_a_wheels_cupti_is_found(start, server, built, tmp_path, prefix):
    wheel = shutil.copytree(built / "13", tmp_path / "nvidia/cu13/lib")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    guest = start(injected=False, cupti=[], prefix=prefix, PYTHONPATH=path)
    if not prefix:
        guest("enter()")
    assert guest("launch()") == GATED
    assert str(wheel / "libcupti.so.13") in guest("loaded_cuptis()")  # a real one may be too


def test_cupti_is_looked_for_in_the_programs_python_and_the_toolkit(tmp_path, monkeypatch):
    program = tmp_path / "venv/bin/python"
    wheel = tmp_path / "venv/lib/python3.9/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12"
    toolkit = tmp_path / "cuda/extras/CUPTI/lib64/libcupti.so.13"
    for file in [program, wheel, toolkit]:
        file.parent.mkdir(parents=True)
        file.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    first, *_, last = guest_setup.cupti_paths(str(program)).split(":")
    assert (first, last) == (str(wheel), str(toolkit))


def test_blocks_gate_every_thread_until_the_last_one_ends(start, server):
    guest = start(injected=False)
    for _ in range(2):
        assert guest("launch()") == UNGATED
        guest("enter(), enter(), in_a_thread(enter)")
        assert guest("in_a_thread(launch), in_a_thread(guest.is_guest)") == (GATED, False)
        guest("leave(0), leave(0)")
        assert guest("launch(), guest.is_guest()") == (GATED, False)
        guest("leave()")
    assert guest("profile()") == 0
    assert guest.finish() == ""


@pytest.mark.parametrize("inside", ["launch()", "None"], ids=["initialised", "not initialised"])
def test_the_end_of_a_block_leaves_an_injected_guest_gated(start, server, inside):
    guest = start()
    guest(f"enter(), {inside}, leave()")
    assert guest("launch()") == GATED
    assert guest.finish() == ""


def test_a_block_neither_initialises_cuda_nor_imports_the_engine(start):
    guest = start(injected=False)
    guest("enter()")
    assert guest("get('initialised')") == 0
    assert not {"numpy", "torch", "crosslane.engine"} & set(guest("list(sys.modules)"))


def test_a_block_is_quiet_with_no_gpu():
    program = "from crosslane.preemption.guest import offline\nwith offline(): print('ran')"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ran\n", b"")


def test_only_the_task_inside_a_block_is_a_guest():
    async def inside():
        with offline():
            await asyncio.sleep(0)
            return is_guest()

    async def beside():
        return is_guest()

    async def both():
        return await asyncio.gather(inside(), beside())

    assert asyncio.run(both()) == [True, False]


def test_an_exception_ends_a_block():
    with pytest.raises(KeyError), offline():
        raise KeyError
    assert not is_guest()


def test_the_declared_abi_matches_nvidias_headers(tmp_path):
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if not (headers / "cupti.h").exists():
        pytest.skip("needs the CUDA toolkit's headers")
    ours, check = Path(__file__).parents[2] / "native/guest", tmp_path / "check"
    includes = ["-I", headers, "-I", ours]
    subprocess.run(
        ["c++", "-std=c++20", *includes, FAKES / "check_abi.cpp", "-o", check], check=True
    )
    subprocess.run([check], check=True)
