"""Our structs and request numbers, compiled against the kernel's own header."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_the_declarations_are_the_kernels():
    folder = os.environ.get("KERNEL_HEADERS")
    system = Path("/usr/include/linux/kfd_ioctl.h")
    if not folder and not (system.exists() and "DBG_TRAP_SUSPEND_QUEUES" in system.read_text()):
        pytest.skip("needs the headers of Linux 6.5 or later; set KERNEL_HEADERS to their folder")
    include = ["-isystem", folder] if folder else []
    assert not folder or Path(folder, "linux/kfd_ioctl.h").exists()
    command = ["c++", "-std=c++20", "-fsyntax-only", *include, "-I", HERE.parents[1] / "native"]
    result = subprocess.run([*command, HERE / "abi_check.cpp"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
