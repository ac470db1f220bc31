"""The example kernels: on a GPU, and as far as they can be run or compiled without one."""

import ctypes
import os
import subprocess
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

from crosslane import kernels

CALLS = 4 * 3  # the ragged shapes, by the activations that the examples have
ALIGNED_CALLS = 3 * 3


def example(name, *needs):
    for module in needs:
        pytest.importorskip(module)
    return resolve_name(f"examples.kernels.{name}")


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="there is a GPU to run it")
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
def test_triton_in_its_interpreter():
    assert kernels.check("linear", example("triton_linear:linear", "triton"), device="cpu") == CALLS


def test_warp_on_the_cpu():
    assert kernels.check("linear", example("warp_linear:linear", "warp"), device="cpu") == CALLS


def test_cuda_compiles_for_hopper():
    cubin = example("cuda_linear", "cuda.core").build(9, 0).code
    assert cubin.startswith(b"\x7fELF")
    assert all(b".text." + name in cubin for name in (b"naive", b"tiled", b"tensor_core"))


def test_cuda_on_a_model_of_the_gpu(monkeypatch, tmp_path):
    module = example("cuda_linear", "cuda.core")
    flags = [
        "-std=c++17",
        "-O2",
        "-march=native",
        "-fno-strict-aliasing",
        "-shared",
        "-fPIC",
        "-x",
        "c++",
    ]
    headers = Path(__file__).with_name("on_host")
    subprocess.run(
        ["c++", *flags, "-I", headers, module.SOURCE, "-o", tmp_path / "k.so"], check=True
    )

    def launch(library, name, grid, threads, *arguments):
        words = (each.data_ptr() if torch.is_tensor(each) else each for each in arguments)
        library.launch(getattr(library, name), *grid, threads, (ctypes.c_long * 8)(*words))

    monkeypatch.setattr(module, "build", lambda: ctypes.CDLL(tmp_path / "k.so"))
    monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", tuple)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    ladder = module.naive, module.tiled, module.linear
    passed = [kernels.check("linear", kernel, device="cpu") for kernel in ladder]
    assert passed == [CALLS, CALLS, ALIGNED_CALLS]


def test_cutile_exports_for_hopper(tmp_path):
    module = example("cutile_cubin", "cuda.core", "cuda.tile")
    module.export(tmp_path / "linear.cubin", "sm_90")
    cubin = (tmp_path / "linear.cubin").read_bytes()
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.linear_{name}".encode() in cubin for name in module.ACTIVATIONS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "needs", "calls"),
    [
        ("cuda_linear:naive", "cuda.core", CALLS),
        ("cuda_linear:tiled", "cuda.core", CALLS),
        ("cuda_linear:linear", "cuda.core", ALIGNED_CALLS),
        ("triton_linear:linear", "triton", CALLS),
        ("warp_linear:linear", "warp", CALLS),
        ("cutile_linear:linear", "cuda.tile", CALLS),
    ],
)
def test_on_a_gpu(name, needs, calls):
    assert kernels.check("linear", example(name, needs)) == calls


@pytest.mark.gpu
def test_the_exported_cutile_cubin_on_a_gpu():
    module = example("cutile_cubin", "cuda.core")
    if not module.CUBIN.exists():
        pytest.skip("there is no cubin; run: python -m examples.kernels.cutile_cubin")
    assert kernels.check("linear", module.linear) == ALIGNED_CALLS
