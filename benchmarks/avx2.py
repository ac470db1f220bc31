"""Holds the contestants' processes to AVX2 on a newer CPU, by preloading `avx2.c`."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.machine import cpu_flags
from benchmarks.models import cached

_SOURCE = Path(__file__).with_suffix(".c")
_PROBE = """
from numpy._core._multiarray_umath import __cpu_features__ as has
assert has["AVX2"] and not has["AVX512F"], "NumPy still sees AVX-512"
"""


def environment(cache: Path) -> dict[str, str]:
    """The variables under which a process sees nothing newer than AVX2."""
    flags = cpu_flags()
    if "avx2" not in flags:
        raise BenchmarkError("--avx2 needs a CPU that has AVX2")
    if not flags & {"avx512f", "avx_vnni"}:
        return {}
    if "cpuid_fault" not in flags:
        raise BenchmarkError(
            "--avx2 needs CPUID faulting (cpuid_fault in /proc/cpuinfo), which this CPU or its "
            "hypervisor lacks; use a machine that has it, or one with only AVX2"
        )
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:8]
    variables = {
        "LD_PRELOAD": str(cached(cache / f"avx2-{digest}", _compile) / "avx2.so"),
        # The C library chooses its own routines before any preloaded code runs.
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD",
    }
    _run([sys.executable, "-c", _PROBE], variables)
    return variables


def _compile(folder: Path) -> None:
    _run(["cc", "-O2", "-shared", "-fPIC", str(_SOURCE), "-o", str(folder / "avx2.so")], {})


def _run(command: list[str], variables: dict[str, str]) -> None:
    try:
        subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=True
        )
    except FileNotFoundError:
        raise BenchmarkError("--avx2 needs a C compiler, as cc") from None
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(f"--avx2 does not work here: {error.stderr or error}") from None
