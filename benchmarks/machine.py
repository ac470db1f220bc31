"""The hardware and the software that the figures were taken on."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_VECTOR_UNITS = ("amx_bf16", "amx_int8", "avx512_bf16", "avx512_vnni", "avx512f", "avx2", "asimd")
_PACKAGES = (
    "crosslane",
    "numpy",
    "tokenizers",
    "torch",
    "triton",
    "transformers",
    "sentence-transformers",
    "onnxruntime",
    "openvino",
)


def cpu_flags() -> set[str]:
    return set((_cpuinfo("flags") or _cpuinfo("Features")).split())


def gpu() -> str | None:
    query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader", "--id=0"]
    return _output(["nvidia-smi", *query])


def describe() -> dict[str, str]:
    flags = cpu_flags()
    units = " ".join(unit for unit in _VECTOR_UNITS if unit in flags)
    cpus = len(os.sched_getaffinity(0))
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    commit = _output(["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"])
    return {
        "cpu": f"{_cpuinfo('model name') or platform.machine()}, {cpus} CPUs, {units}",
        "gpu": gpu() or "none",
        "system": platform.platform(),
        "software": ", ".join(versions),
        "commit": commit or "unknown",
    }


def _cpuinfo(field: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() == field:
            return value.strip()
    return ""


def _output(command: list[str]) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
