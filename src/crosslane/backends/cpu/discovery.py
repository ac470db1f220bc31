"""The CPU as a Device."""

import platform

from crosslane.backends.base import Device
from crosslane.backends.cpu import _native, topology

_MATRIX_UNITS = {
    "amx": "AMX (bf16, int8)",
    "avx512_bf16": "none; AVX-512 with bf16 and VNNI",
    "avx512": "none; AVX-512 with VNNI",
    "avx2_vnni": "none; AVX2 with VNNI",
    "avx2": "none; AVX2",
    "portable": "none; 128-bit vectors",
}


def find_cpu() -> Device:
    best = _native.usable_kernels()[0].name
    units = _MATRIX_UNITS[best]
    if _native.amx_withheld():
        units += " (the CPU has AMX, but the system withholds it: it needs Linux 5.16 or later)"
    return Device(
        name="cpu",
        model=topology.model_name() or platform.machine(),
        matrix_units=units,
        precisions=("bf16", "fp32", "int8") if best == "amx" else ("fp32", "bf16", "int8"),
        memory_bytes=topology.memory_bytes(),
        numa_nodes=topology.numa_nodes(),
        threads=topology.default_threads(),
    )
