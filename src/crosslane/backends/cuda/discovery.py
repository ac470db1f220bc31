"""NVIDIA and AMD GPUs as Devices, each with the reason why it cannot be used, if there is one."""

import os
import re
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from crosslane.backends.base import Device
from crosslane.backends.cpu.topology import pci_nodes
from crosslane.backends.cuda.driver import Driver
from crosslane.backends.cuda.hip import Hip
from crosslane.backends.cuda.runtime import Card, Runtime
from crosslane.errors import DeviceError

_PRECISIONS = ("fp16", "bf16", "fp32")
_INSTALL = "install crosslane with its cuda extra"
_INSTALL_ROCM = "install PyTorch's ROCm build, which brings its own Triton"
_AMD_DRIVER = Path("/dev/kfd")


@dataclass(frozen=True)
class Build:
    """Where PyTorch is, and the major version of the toolkit that it was built for."""

    folder: Path | None = None
    cuda: int | None = None
    hip: int | None = None


def torch_build() -> Build:
    """Read rather than imported, so that choosing the CPU never waits for PyTorch."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return Build()
    folder = Path(torch.origin).parent
    try:
        text = (folder / "version.py").read_text()
    except OSError:
        return Build(folder)
    majors = re.findall(r"^(cuda|hip)\b.*=\s*['\"](\d+)", text, re.MULTILINE)
    return Build(folder, **{toolkit: int(major) for toolkit, major in majors})


def open_runtime() -> Runtime:
    """The one that PyTorch uses."""
    build = torch_build()
    return Hip(build.folder, build.hip) if build.hip else Driver()


def find_gpus() -> list[Device]:
    """The other vendor's are listed only if PyTorch's has none, since PyTorch cannot number them.

    With no GPU to list, the one entry is named `cuda`, and says why.
    """
    build, problems = torch_build(), []
    for open_ in (open_runtime, Driver if build.hip else Hip):
        try:
            runtime = open_()
            cards, problem = runtime.cards(), _software_problem(runtime, build)
        except DeviceError as error:
            problems.append(str(error))
            continue
        if cards:
            return [_describe(index, card, problem) for index, card in enumerate(cards)]
        problems.append(f"the {'AMD' if isinstance(runtime, Hip) else 'NVIDIA'} driver sees no GPU")
    model, problem = "AMD GPU" if build.hip else "NVIDIA GPU", problems[0]
    if not build.hip and _AMD_DRIVER.exists():
        problem += f". For an AMD GPU, {_INSTALL_ROCM}"
    return [Device("cuda", model, "none", (), problem=problem)]


def _describe(index: int, card: Card, problem: str | None) -> Device:
    return Device(
        name=f"cuda:{index}",
        model=card.model,
        matrix_units=card.matrix_units,
        precisions=(*_PRECISIONS, "fp8") if card.has_fp8 else _PRECISIONS,
        memory_bytes=card.memory_bytes,
        numa_nodes=pci_nodes(card.pci_address),
        problem=card.problem or problem,
    )


def _software_problem(runtime: Runtime, build: Build) -> str | None:
    install = _INSTALL_ROCM if isinstance(runtime, Hip) else _INSTALL
    if build.folder is None:
        return f"PyTorch is not installed; {install}"
    if isinstance(runtime, Hip):
        if build.hip is None:
            kind = "for CUDA" if build.cuda else "without ROCm"
            return f"the installed PyTorch is built {kind}; {install}"
    elif build.cuda is None:
        kind = "for ROCm" if build.hip else "without CUDA"
        return f"the installed PyTorch is built {kind}; install a CUDA build of it"
    elif isinstance(runtime, Driver) and build.cuda > (newest := runtime.cuda_major()):
        return (
            f"PyTorch is built for CUDA {build.cuda}, and the driver runs only CUDA {newest}; "
            "update the driver, or install a PyTorch built for it"
        )
    if find_spec("triton") is None:
        return f"Triton is not installed; {install}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers, and there are none; install python3-dev"
    return None
