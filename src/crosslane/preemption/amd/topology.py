"""The GPUs that KFD lists in sysfs. Each partition of a split GPU is one."""

import re
from dataclasses import dataclass
from pathlib import Path

from crosslane.errors import InputError
from crosslane.preemption.amd.files import read_text

LIVE_NODES = Path("/sys/class/kfd/kfd/topology/nodes")

_PROPERTY = re.compile(r"(\w+)\s+([0-9]{1,20})")
_LAST_PROPERTY = "max_engine_clk_ccompute"
_SAVE_AGAIN = f"save it again from {LIVE_NODES}"


@dataclass(frozen=True)
class Gpu:
    """None is what an older kernel, or a partial copy, does not tell."""

    node: int
    gpu_id: int | None = None
    target: str | None = None  # gfx942
    pci_address: str | None = None
    compute_units: int | None = None  # of all XCCs
    xccs: int | None = None
    slots_per_xcc: int | None = None  # the CP slots that user queues may take
    sdma_slots: int | None = None


@dataclass(frozen=True)
class Topology:
    gpus: tuple[Gpu, ...] = ()
    denied: tuple[int, ...] = ()  # nodes that we may not read, as a container's other GPUs


def read_topology(nodes: Path = LIVE_NODES) -> Topology:
    """Empty where there is no such folder, as on a machine without the driver."""
    try:
        folders = [path for path in nodes.iterdir() if path.name.isdecimal()]
    except FileNotFoundError:
        return Topology()
    except OSError as error:
        raise InputError(f"cannot list {nodes}: {error.strerror}; check its permissions") from None
    gpus, denied = [], []
    for folder in sorted(folders, key=lambda path: int(path.name)):
        try:
            if gpu := _read_node(folder):
                gpus.append(gpu)
        except PermissionError:
            denied.append(int(folder.name))
    return Topology(tuple(gpus), tuple(denied))


def _read_node(folder: Path) -> Gpu | None:
    facts = _read_properties(folder)
    if not facts["simd_count"]:
        return None  # a CPU
    version, per_unit = facts.get("gfx_target_version"), facts.get("simd_per_cu")
    target = address = None
    if version:
        target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    if (at := facts.get("location_id")) is not None:
        address = f"{facts.get('domain', 0):04x}:{at >> 8:02x}:{at >> 3 & 31:02x}.{at & 7}"
    engines = facts.get("num_sdma_engines", 0) + facts.get("num_sdma_xgmi_engines", 0)
    return Gpu(
        node=int(folder.name),
        gpu_id=_read_gpu_id(folder),
        target=target,
        pci_address=address,
        compute_units=facts["simd_count"] // per_unit if per_unit else None,
        xccs=facts.get("num_xcc"),
        slots_per_xcc=facts.get("num_cp_queues"),
        sdma_slots=engines * facts.get("num_sdma_queues_per_engine", 0) or None,
    )


def _read_properties(folder: Path) -> dict[str, int]:
    path = folder / "properties"
    if (text := _read(path)) is None:
        raise InputError(f"{path} is missing; {_SAVE_AGAIN}")
    lines = [line.strip() for line in text.splitlines()]
    found = [_PROPERTY.fullmatch(line) for line in lines]
    facts = {match[1]: int(match[2]) for match in found if match}
    if _LAST_PROPERTY not in facts or "simd_count" not in facts:
        raise InputError(f"{path} is cut off, or is not a node's properties; {_SAVE_AGAIN}")
    return facts


def _read_gpu_id(folder: Path) -> int | None:
    if not (text := (_read(folder / "gpu_id") or "").strip()):
        return None
    if not re.fullmatch("[0-9]{1,10}", text):
        raise InputError(f"{folder / 'gpu_id'} does not hold a decimal number; {_SAVE_AGAIN}")
    return int(text)


def _read(path: Path) -> str | None:
    for choice in (path, path.with_suffix(".gz")):
        try:
            return read_text(choice).replace("\0", "")  # tar pads a sysfs file to its claimed size
        except FileNotFoundError:
            continue
    return None
