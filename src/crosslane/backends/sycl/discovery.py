"""Finding SYCL devices. Nothing is loaded unless `make sycl` has installed it."""

import json
import logging
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from crosslane.backends.base import Device
from crosslane.backends.sycl import library
from crosslane.errors import DeviceError

_RENDER_NODES = Path("/dev/dri")
# What the kernels ask of a work-group.
_LEAST_GROUP, _GPU_LOCAL_BYTES, _CPU_LOCAL_BYTES = 256, 32 << 10, 64 << 10


@dataclass(frozen=True)
class Facts:
    """As native/sycl/device.cpp describes a device."""

    model: str
    runtime: str
    driver: str
    is_cpu: bool
    memory_bytes: int
    local_bytes: int
    compute_units: int
    max_group: int
    has_fp16: bool
    has_usm: bool
    has_graphs: bool
    sub_groups: list[int]


def find_sycl() -> list[Device]:
    """If there is none, one unusable device that says why."""
    try:
        found = [_device(f"sycl:{index}", facts) for index, facts in enumerate(all_facts())]
    except DeviceError as error:
        return [Device("sycl", "none", "none", (), problem=str(error))]
    problem = "the SYCL runtime finds no device; install your GPU's compute driver"
    if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        problem += f", or unset ONEAPI_DEVICE_SELECTOR, which is {selector!r}"
    return found or [Device("sycl", "none", "none", (), problem=problem)]


def mention_gpus() -> None:
    """`auto` leaves them out, since the kernels have never run on one.

    Starting the runtime takes time and spoils later forks, so it is not asked.
    """
    if library.PATH.exists() and _has_render_node():
        logging.getLogger("crosslane").warning(
            "SYCL devices are left out: their kernels have not been run on a GPU yet; to opt in, "
            'name the device (device="sycl", or --device sycl)'
        )


def mention_missing_gpu() -> None:
    """`make sycl` installs a CPU runtime, so there is a sycl:0 even with no driver for the GPU."""
    if all_facts()[0].is_cpu and _has_render_node():
        logging.getLogger("crosslane").warning(
            "SYCL finds no GPU, so sycl:0 is the CPU; an Intel GPU needs its compute driver, the "
            "Level Zero loader, and access to %s/renderD*",
            _RENDER_NODES,
        )


@cache
def all_facts() -> list[Facts]:
    loaded = library.load()
    loaded.call("sycl", "describe")
    return [Facts(**each) for each in json.loads(loaded.text())]


def index_of(name: str) -> int:
    return int(name.removeprefix("sycl:"))


def is_gpu(name: str) -> bool:
    """Whether an open device, of any back end, is a SYCL GPU."""
    return name.startswith("sycl:") and not all_facts()[index_of(name)].is_cpu


def _has_render_node() -> bool:
    return any(_RENDER_NODES.glob("renderD*"))


def _device(name: str, facts: Facts) -> Device:
    precisions = ("fp32", "fp16") if facts.is_cpu else ("fp16", "fp32")
    local_bytes = _CPU_LOCAL_BYTES if facts.is_cpu else _GPU_LOCAL_BYTES
    problem = None
    if not facts.has_usm:
        problem = "its driver has no unified shared memory; update the driver"
    elif not facts.has_fp16:
        problem = "the kernels need fp16, in either precision; use another device"
    elif facts.max_group < _LEAST_GROUP or facts.local_bytes < local_bytes:
        problem = (
            f"the kernels need work-groups of {_LEAST_GROUP} with {local_bytes >> 10} KiB "
            "of local memory; use another device"
        )
    features = [
        f"{'CPU' if facts.is_cpu else 'GPU'} through {facts.runtime.removeprefix('ext_oneapi_')}",
        f"{facts.compute_units} compute units",
        f"sub-groups of {'/'.join(map(str, facts.sub_groups))}",
        f"{facts.local_bytes >> 10} KiB of local memory",
        "graphs" if facts.has_graphs else "no graphs",
    ]
    model = f"{facts.model.strip()} ({', '.join(features)})"
    return Device(name, model, "none in use", precisions, facts.memory_bytes, problem=problem)
