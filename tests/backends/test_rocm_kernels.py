"""The kernels on AMD's MI300, as far as a compiler can tell."""

import pkgutil
from importlib import import_module
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import torch
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime import KernelInterface

from crosslane.backends import cuda
from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.kernels import linear
from crosslane.program import Activation
from tests.backends.compiling import lines_from

LDS_BYTES = 64 * 1024
PRECISIONS = ("fp16", "bf16", "fp32")


@pytest.fixture(scope="module")
def compiled():
    return [line.split() for line in lines_from("tests.backends.compile_for_mi300")]


def entry_points():
    """Every `@triton.jit` function of the back end that no other one calls. Not Gluon's."""
    modules = pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    values = [value for each in modules for value in vars(import_module(each.name)).values()]
    values = [value for value in values if not isinstance(value, GluonJITFunction)]
    jitted = {value.fn for value in values if isinstance(value, KernelInterface)}
    named = [fn.__globals__.get(name) for fn in jitted for name in fn.__code__.co_names]
    called = {value.fn for value in named if isinstance(value, KernelInterface)}
    ours = (fn for fn in jitted - called if fn.__module__.startswith(cuda.__name__))
    return {f"{fn.__module__}.{fn.__name__}" for fn in ours}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_kernel_compiles_for_gfx942(compiled, precision):
    done = {kernel for each, kernel, *_ in compiled if each == precision}
    assert done == entry_points(), "give each kernel a case in compile_for_mi300.py"


def test_every_kernel_fits_in_lds(compiled):
    assert [line for line in compiled if int(line[2]) > LDS_BYTES] == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_multiplies_use_the_matrix_cores(compiled, precision):
    lines = (line for line in compiled if (line[0], line[3]) == (precision, "mfma"))
    found = {kernel.rpartition(".")[2] for _, kernel, *_ in lines}
    assert found == {"_attend", "_attention", "_implicit", "_matmul", "_plain", "_tma"}


@pytest.mark.parametrize("hip", [None, "7.1"])
def test_gfx942_does_not_pass_for_hopper(monkeypatch, hip):
    gpu = SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    able = capabilities.of.__wrapped__(torch.device("cuda:0"))
    monkeypatch.setattr(capabilities, "of", lambda _: able)

    x = torch.empty(2048, 128, dtype=torch.float16)
    offered = linear.Operands(x, x, x[:128], x[0], Activation.NONE).candidates()
    options = offered[-1].bind(linear.Operands(x, x, x[:128], x[0], Activation.NONE)).keywords
    has_tma = any(getattr(candidate, "tma", False) for candidate in offered)
    assert has_tma == options["EARLY"] == ("launch_pdl" in options) == able.cudnn == (hip is None)
