"""What a guest on AMD GPUs needs: our library, its share of each GPU, and a program's variables."""

import logging
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from crosslane.errors import InputError
from crosslane.preemption import _gate
from crosslane.preemption.amd.naming import gate_uuid
from crosslane.preemption.amd.topology import LIVE_NODES, Gpu, read_topology
from crosslane.preemption.guest_setup import UNGATED

DEVICE = "/dev/kfd"

Allowances = dict[Gpu, tuple[int, int]]

_LIBRARY = "libcrosslane_amd.so"
_HIP_QUEUES, _HIP_DEFAULT = "GPU_MAX_HW_QUEUES", 4
_HIP_PRIORITIES = 3  # each has a pool of that many queues
_RUNTIME_QUEUES = 1  # ROCr's own, beside the pools
_logger = logging.getLogger("crosslane")


def library_path() -> Path:
    """The copy that was preloaded, which may be from another installation than this one."""
    for entry in map(Path, re.split("[ :]", os.environ.get("LD_PRELOAD", ""))):
        if entry.name == _LIBRARY and entry.is_file():
            return entry
    return Path(_gate.__file__).absolute().with_name(_LIBRARY)


def find_gpus() -> list[Gpu]:
    try:
        return [gpu for gpu in read_topology(LIVE_NODES).gpus if gpu.gpu_id and gpu.pci_address]
    except InputError as error:
        _logger.warning("%s: %s", UNGATED, error)
        return []


def uuid_of(gpu: Gpu) -> bytes:
    domain, bus, device, _ = (int(part, 16) for part in re.split("[:.]", gpu.pci_address or ""))
    return gate_uuid(domain, bus, device)


def describe(gpus: Iterable[Gpu], allowed: Allowances | None = None) -> str:
    """For native/amd/setup.hpp. On a GPU with no allowance, a guest yields at the gate."""
    words = [DEVICE]
    for gpu in gpus:
        units, slots = (allowed or {}).get(gpu, (0, 0))
        words.append(f"{gpu.gpu_id} {units} {slots} {_gate.gate_path(uuid_of(gpu))}")
    return " ".join(words)


def allowance(gpu: Gpu, reserve: float) -> tuple[int, int]:
    """The compute units and the queue slots that a guest may take. The rest is rounded up."""
    # Every chiplet keeps as many as the others, and from gfx10 on, units work in pairs.
    step = (gpu.xccs or 1) * (2 if re.fullmatch("gfx1...", gpu.target or "") else 1)
    if not (gpu.slots_per_xcc and gpu.compute_units):
        cause = "its driver does not count its compute units and queue slots"
    elif (steps := gpu.compute_units // step) < 2:
        cause = "it has too few compute units"
    elif re.fullmatch("gfx110.", gpu.target or ""):
        cause = "on RDNA 3, the driver refuses CU masks in the debug session that a guest needs"
    else:
        return step * _rest(steps, reserve), _rest(gpu.slots_per_xcc, reserve)
    raise InputError(f"cannot reserve a share of the GPU at {gpu.pci_address}: {cause}")


def amd_variables(reserve: float | None) -> dict[str, str]:
    """Those that make a program and its children guests. There are none without an AMD GPU."""
    if not (gpus := find_gpus()):
        if reserve:
            _logger.warning("--reserve is ignored: it is for AMD GPUs, and there are none")
        return {}
    library, preloaded = str(library_path()), os.environ.get("LD_PRELOAD", "")
    if re.search("[ :]", library):
        _logger.warning(
            "%s: LD_PRELOAD cannot name %s; install crosslane in a path with no space or colon",
            UNGATED,
            library,
        )
        return {}
    allowed = _allowances(gpus, reserve) if reserve else {}
    variables = {"CROSSLANE_AMD_GPUS": describe(gpus, allowed)}
    if library not in preloaded:  # last, since a sanitizer must be first
        variables["LD_PRELOAD"] = f"{preloaded}:{library}".lstrip(":")
    if allowed:
        slots = min(slots for _, slots in allowed.values())
        asked = os.environ.get(_HIP_QUEUES, "")
        most = int(asked) if re.fullmatch("[1-9][0-9]{0,8}", asked) else _HIP_DEFAULT
        fitting = max(1, (slots - _RUNTIME_QUEUES) // _HIP_PRIORITIES)
        variables[_HIP_QUEUES] = str(min(most, fitting))
    return variables


def _allowances(gpus: Iterable[Gpu], reserve: float) -> Allowances:
    """A CPU's small integrated GPU must not keep the others from being reserved."""
    allowed, refusals = {}, []
    for gpu in gpus:
        try:
            allowed[gpu] = allowance(gpu, reserve)
        except InputError as error:
            refusals.append(error)
    if not allowed:
        raise InputError(f"{refusals[0]}; leave out --reserve")
    for refusal in refusals:
        _logger.warning("%s; the program's work there is suspended for queries instead", refusal)
    return allowed


def _rest(count: int, share: float) -> int:
    return max(1, count - math.ceil(round(count * share, 9)))
