"""Discovery, streams and the native link on AMD, against `fake_hip.c`."""

import ctypes
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

import torch
import triton

from crosslane.backends import open_backends
from crosslane.backends.cuda import (
    _link,
    capabilities,
    discovery,
    driver,
    lanes,
    streams,
    suspension,
)
from crosslane.backends.cuda.hip import Properties
from crosslane.backends.cuda.lowering import flops_per_row
from crosslane.errors import DeviceError
from crosslane.preemption._gate import Gate
from crosslane.preemption.amd.naming import gate_uuid
from tests.backends import op_table
from tests.backends.pretend_gpu import pretend

GPU = torch.device("cuda:1")  # not the thread's current one


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    library = tmp_path_factory.mktemp("hip") / "libamdhip64.so"
    headers = Path(triton.__file__).with_name("backends") / "amd/include"
    flags = "-shared", "-fPIC", "-Wl,-Bsymbolic", "-D__HIP_PLATFORM_AMD__", f"-I{headers}"
    source = Path(__file__).with_name("fake_hip.c")
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return library


@pytest.fixture
def install(built, tmp_path, monkeypatch):
    """`install(...)` makes a machine with a PyTorch and a fresh HIP, and returns that library."""
    (tmp_path / "torch").mkdir()
    spec = SimpleNamespace(origin=str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr(discovery, "find_spec", lambda _: spec)
    monkeypatch.setattr(discovery, "_AMD_DRIVER", tmp_path / "kfd")
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("CC", "cc")

    def install(at="torch/lib/libamdhip64.so", cuda=None, hip="7.1.25424"):
        version = f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
        (tmp_path / "torch/version.py").write_text(version)
        (tmp_path / at).parent.mkdir(parents=True, exist_ok=True)
        return ctypes.CDLL(shutil.copy(built, tmp_path / at))

    return install


@pytest.fixture
def engine(install, monkeypatch):
    """The real Suspension of an MI300X, with a private gate."""
    hip, names = install(), []
    gpu = SimpleNamespace(gcnArchName="gfx942", multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda at, _: SimpleNamespace(cuda_stream=at))
    monkeypatch.setattr(capabilities, "of", lambda _: capabilities.of_amd("gfx942"))
    monkeypatch.setattr(suspension, "gate_of", lambda _, uuid: names.append(uuid) or Gate(""))
    monkeypatch.setattr(streams, "_partition", streams._partition.__wrapped__)
    monkeypatch.setattr(streams, "_spare", type(streams._spare)(list))
    monkeypatch.setattr(streams, "confined", {})
    monkeypatch.setattr(streams, "exempt", lambda _: None)
    made = suspension.Suspension(GPU)
    made.hip, made.names = hip, names
    return made


def variable(hip, name):
    return ctypes.c_int.in_dll(hip, f"fake_{name}")


def current_device(hip):
    hip.hipGetDevice(ctypes.byref(device := ctypes.c_int()))
    return device.value


def described(stream):
    """Its device, priority, flags and compute units."""
    return list((ctypes.c_int * 4).from_address(stream.cuda_stream))


class Doubler:
    """A port, with a graph that doubles its numbers and notes the marker."""

    def __init__(self, engine, turns):
        self.buffers, self.markers = np.zeros((4, 8), np.float32), []
        copies = streams.take_stream(streams.Place(GPU)).cuda_stream
        self.port = _link.Port(turns, copies, *(row.ctypes.data for row in self.buffers))
        buffers, markers = self.buffers, self.markers

        def double():
            buffers[3] = 2 * buffers[1]
            markers.append(int(engine.marker[0]))

        self.graph = ctypes.CFUNCTYPE(None)(double)

    def run(self, number):
        self.buffers[0] = number
        _, started, ended = self.port.run(ctypes.cast(self.graph, ctypes.c_void_p).value, 32, 32)
        assert ended - started == pytest.approx(0.002)
        return self.buffers[2].tolist()


@pytest.mark.parametrize(
    ("folder", "version"), [("torch", ""), ("_rocm_sdk_core", ".7"), ("rocm", ".7")]
)
def test_amd_gpus_are_listed_as_cuda(install, folder, version):
    hip = install(f"{folder}/lib/libamdhip64.so{version}")
    assert ctypes.c_size_t.in_dll(hip, "fake_properties_bytes").value == ctypes.sizeof(Properties)
    gpus = discovery.find_gpus()
    assert [(gpu.name, gpu.problem) for gpu in gpus] == [("cuda:0", None), ("cuda:1", None)]
    facts = gpus[1].model, gpus[1].matrix_units, gpus[1].memory_bytes
    assert facts == ("AMD Instinct MI300X", "Matrix Cores (gfx942)", 192 << 30)


@pytest.mark.parametrize(("cuda", "built_"), [("13.0", "for CUDA"), (None, "without ROCm")])
def test_another_build_of_pytorch_is_named_as_the_problem(install, cuda, built_):
    install("rocm/lib/libamdhip64.so.7", cuda, hip=None)
    assert open_backends("auto")[0].device == "cpu"
    with pytest.raises(DeviceError, match=f"cuda:1 is unusable: .* built {built_}; .* ROCm build"):
        open_backends("cuda:1")


def test_without_hip_only_a_machine_with_amds_driver_hears_of_rocm(install, tmp_path):
    install("elsewhere", "13.0", hip=None)
    assert "ROCm" not in discovery.find_gpus()[0].problem
    (tmp_path / "kfd").touch()
    assert "For an AMD GPU, install PyTorch's ROCm build" in discovery.find_gpus()[0].problem
    install("elsewhere-too")
    assert "HIP runtime cannot be loaded" in discovery.find_gpus()[0].problem


def test_an_old_or_hidden_gpu_says_why(install):
    hip = install()
    (ctypes.c_char * 64).in_dll(hip, "fake_architecture").value = b"gfx906:xnack-"
    assert "it is a gfx906" in discovery.find_gpus()[0].problem
    variable(hip, "count").value = 0
    (gpu,) = discovery.find_gpus()
    assert (gpu.name, gpu.model) == ("cuda", "AMD GPU")
    assert "sees no GPU; check HIP_VISIBLE_DEVICES" in gpu.problem


def test_the_gate_is_named_as_a_guest_names_it(engine):
    assert engine.names == [gate_uuid(0xFFFE, 0xC2, 0x1F)]


def test_streams_have_their_device_priority_and_mask(engine):
    assert described(engine.online_stream()[0]) == [1, -1, 1, 304]
    assert described(engine.offline_stream(None)[0]) == [1, 0, 1, 304]
    for reserve, units in [(0.01, 296), (0.25, 224), (0.5, 152)]:
        stream, _ = engine.offline_stream(reserve)
        assert described(stream) == [1, 0, 0, units]
        assert streams.confined[stream.cuda_stream] == units
    assert current_device(engine.hip) == 0
    variable(engine.hip, "wave").value = 32
    with pytest.raises(DeviceError, match="reserve is not supported on cuda:1"):
        engine.offline_stream(0.3)


@pytest.mark.parametrize("kind", ["online", "offline", "reserved"])
def test_a_batch_goes_there_and_back(engine, kind):
    reserve = 0.25 if kind == "reserved" else None
    _, turns = engine.online_stream() if kind == "online" else engine.offline_stream(reserve)
    doubler = Doubler(engine, turns)
    assert doubler.run(3) == [6] * 8
    with pytest.raises(RuntimeError, match="invalid argument in hipGraphLaunch"):
        doubler.port.run(0, 32, 32)
    assert engine.marker[0] == 1
    assert engine.gate.watching(partial(doubler.run, 5)) == [10] * 8  # which polls, if online
    assert doubler.markers == [int(kind != "offline")] * 2
    assert engine.gate.suspensions == (kind == "online")
    del doubler
    assert (current_device(engine.hip), variable(engine.hip, "events").value) == (0, 0)


def test_an_offline_batch_waits_on_the_host_for_the_gate(engine):
    paced, reserved = (Doubler(engine, engine.offline_stream(each)[1]) for each in (None, 0.25))
    lease = time.monotonic() + 0.09
    ticket = engine.gate.page.raise_(lease)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(paced.run, 1)
        assert reserved.run(2) == [4] * 8
        while not engine.gate.page.is_wanted(time.monotonic()):
            time.sleep(0.001)
        time.sleep(0.03)
        assert not paced.markers or time.monotonic() > lease  # which lowers the gate by itself
        engine.gate.page.lower(ticket, time.monotonic(), 0)
        assert waiting.result() == [2] * 8


def test_an_offline_pass_has_no_checkpoints_and_is_short_as_a_whole(engine, monkeypatch):
    assert engine.slicing("fp16") is None
    assert engine.batch_flops("fp16") == pytest.approx(12 * engine.batch_flops("fp32"))
    backend = pretend(monkeypatch, "fp16")
    program = op_table.CASES[-2].program()
    pretended = lanes.suspension_of(GPU)
    pretended.slicing = engine.slicing
    pretended.batch_flops = lambda _: 3000 * sum(map(flops_per_row, program.ops))
    assert backend.compile_offline(program, backend.compile(program, 8192)).max_tokens == 2048


def test_a_rehearsal_leaves_no_capture_open(install):
    hip, runtime = install(), discovery.open_runtime()
    stream = runtime.create_stream(0)
    with pytest.raises(ZeroDivisionError):
        runtime.rehearse(lambda: 1 / 0, stream)
    runtime.rehearse(lambda: None, stream)
    assert variable(hip, "graphs").value == 0
