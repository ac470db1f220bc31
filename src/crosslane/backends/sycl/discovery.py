"""Finding SYCL devices. Nothing is loaded unless `make sycl` has installed it."""

import json
import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from crosslane.backends.base import Device
from crosslane.backends.sycl import library
from crosslane.errors import DeviceError

_RENDER_NODES = Path("/dev/dri")
# What the kernels ask of a work-group.
_LEAST_GROUP, _LEAST_LOCAL_BYTES = 256, 32 << 10


@dataclass(frozen=True)
class Facts:
    """As native/sycl/device.cpp describes a device."""

    model: str
    runtime: str
    driver: str
    vendor: int  # its PCI id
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
    return found or [Device("sycl", "none", "none", (), problem=problem)]


def mention_gpus() -> None:
    """`auto` leaves them out, since the kernels have never run on one.

    Starting the runtime takes time and spoils later forks, so it is not asked.
    """
    if library.PATH.exists() and any(_RENDER_NODES.glob("renderD*")):
        logging.getLogger("crosslane").warning(
            "SYCL devices are left out: their kernels have not been run on a GPU yet; to opt in, "
            'name the device (device="sycl", or --device sycl)'
        )


@cache
def all_facts() -> list[Facts]:
    loaded = library.load()
    loaded.call("sycl", "describe")
    return [Facts(**each) for each in json.loads(loaded.text())]


def index_of(device: Device) -> int:
    return int(device.name.removeprefix("sycl:"))


def _device(name: str, facts: Facts) -> Device:
    precisions: tuple[str, ...] = ("fp32",)
    if facts.has_fp16:
        precisions = ("fp32", "fp16") if facts.is_cpu else ("fp16", "fp32")
    problem = None
    if not facts.has_usm:
        problem = "its driver has no unified shared memory; update the driver"
    elif facts.max_group < _LEAST_GROUP or facts.local_bytes < _LEAST_LOCAL_BYTES:
        problem = (
            f"the kernels need work-groups of {_LEAST_GROUP} with {_LEAST_LOCAL_BYTES >> 10} KiB "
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
