"""NVIDIA GPUs as Devices, each with the reason why it cannot be used, if there is one."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from crosslane.backends.base import Device
from crosslane.backends.cpu.topology import pci_nodes
from crosslane.backends.cuda.driver import Card, Driver
from crosslane.errors import DeviceError

_PRECISIONS = ("fp16", "bf16", "fp32")
_OLDEST = (8, 0)  # that Triton supports
_INSTALL = "install crosslane with its cuda extra"


def find_gpus() -> list[Device]:
    """With no GPU to list, the one entry is named `cuda`, and says why."""
    try:
        driver = Driver()
        cards, software_problem = driver.cards(), _software_problem(driver.cuda_major())
        if not cards:
            raise DeviceError("the NVIDIA driver sees no GPU")
    except DeviceError as error:
        return [Device("cuda", "NVIDIA GPU", "none", (), problem=str(error))]
    return [_describe(index, card, software_problem) for index, card in enumerate(cards)]


def _describe(index: int, card: Card, problem: str | None) -> Device:
    major, minor = card.capability
    if card.capability < _OLDEST:
        problem = f"its compute capability is {major}.{minor}; 8.0 (Ampere) or later is needed"
    return Device(
        name=f"cuda:{index}",
        model=card.model,
        matrix_units=f"Tensor Cores (sm_{major}{minor})" if major >= 7 else "none",
        precisions=_PRECISIONS,
        memory_bytes=card.memory_bytes,
        numa_nodes=pci_nodes(card.pci_address),
        problem=problem,
    )


def _software_problem(driver_major: int) -> str | None:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return f"PyTorch is not installed; {_INSTALL}"
    needed = _cuda_major(Path(torch.origin).with_name("version.py"))
    if needed is None:
        return "the installed PyTorch is built without CUDA; install a CUDA build of it"
    if needed > driver_major:
        return (
            f"PyTorch is built for CUDA {needed}, and the driver runs only CUDA {driver_major}; "
            "update the driver, or install a PyTorch built for it"
        )
    if find_spec("triton") is None:
        return f"Triton is not installed; {_INSTALL}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers, and there are none; install python3-dev"
    return None


def _cuda_major(version_file: Path) -> int | None:
    """Read rather than imported, so that choosing the CPU never waits for PyTorch."""
    try:
        found = re.search(r"^cuda\b.*=\s*['\"](\d+)", version_file.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
