"""Where the topology and the dumps are: in /sys, or anywhere in a folder that someone saved."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from crosslane.errors import DeviceError, InputError
from crosslane.preemption.amd.dumps import HardwareNode, SoftwareQueue, parse_hqds, parse_mqds
from crosslane.preemption.amd.files import read_text
from crosslane.preemption.amd.topology import Topology, read_topology

SYS = Path("/sys")
MOST_FOLDERS = 2000

_NODES = "class/kfd/kfd/topology/nodes"
_DUMPS = "kernel/debug/kfd"
_NAME = re.compile(r"(?<![a-z])[mh]qds(?![a-z])")

T = TypeVar("T")


@dataclass(frozen=True)
class Sources:
    """None is a part that was not saved."""

    paths: dict[str, Path | None]
    topology: Topology | None
    queues: list[SoftwareQueue] | None
    nodes: list[HardwareNode] | None
    unread: tuple[Path, ...] = ()  # the folder's other dumps and topologies


def read_sources(
    root: Path | None = None, mqds: Path | None = None, hqds: Path | None = None
) -> Sources:
    """With no argument, of this machine. Saved files are never mixed with live ones."""
    chosen = {"mqds": mqds, "hqds": hqds}
    try:
        if not (mqds or hqds) and (live := _sysfs_in(root) if root else SYS):
            return _read_live(live)
        found = _search(root) if root else {}
        for part, path in chosen.items():
            if path:
                found[part] = [root / path if root and (root / path).exists() else path]
        paths = {part: _choose(part, found, root) for part in ("topology", "mqds", "hqds")}
        if not any(paths.values()):
            raise InputError(
                f"{root} holds no file with mqds or hqds in its name, and no topology "
                "(nodes/N/properties); name a dump with --mqds FILE or --hqds FILE"
            )
        topology = read_topology(paths["topology"]) if paths["topology"] else None
        if topology == Topology() and not (paths["mqds"] or paths["hqds"]):
            raise InputError(f"no AMD GPU is in {paths['topology']}; save every node's folder")
        unread = tuple(
            path for part in paths for path in found.get(part, []) if path != paths[part]
        )
        return replace(_read(paths, topology), unread=unread)
    except PermissionError as error:
        raise InputError(
            f"no permission to read {error.filename}; use sudo, or chown the saved files"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _sysfs_in(root: Path) -> Path | None:
    """A whole /sys, such as the host's in a container, is too large to search."""
    is_dir = os.path.isdir  # Path.is_dir would raise for a root that we may not enter
    return next((top for top in (root, root / "sys") if is_dir(top / "devices/system")), None)


def _read_live(top: Path) -> Sources:
    nodes, dumps = top / _NODES, top / _DUMPS
    topology = read_topology(nodes)
    if not topology.gpus and not topology.denied:
        raise DeviceError(
            f"no AMD GPU: the amdgpu driver lists none in {nodes}; load the driver, or read "
            "another machine's saved dumps with --root DIR"
        )
    alone = f"--root {nodes.parent} shows the topology alone"
    try:
        return _read({"topology": nodes, "mqds": dumps / "mqds", "hqds": dumps / "hqds"}, topology)
    except PermissionError:
        raise DeviceError(
            f"no permission to read {dumps}, which takes root and a kernel that is not locked "
            f"down; use sudo, or have root save mqds and hqds and pass --root DIR ({alone})"
        ) from None
    except FileNotFoundError as error:
        raise DeviceError(
            f"{error.filename} is missing; run `sudo mount -t debugfs none {dumps.parent}`, or in "
            f"a container, save the host's mqds and hqds and pass --root DIR ({alone})"
        ) from None


def _read(paths: dict[str, Path | None], topology: Topology | None) -> Sources:
    # Both are read before either is parsed, so that they are as close in time as can be.
    texts = {part: read_text(path) for part in ("mqds", "hqds") if (path := paths[part])}

    def parsed(part: str, parse: Callable[[str, str], T]) -> T | None:
        return parse(texts[part], str(paths[part])) if part in texts else None

    return Sources(paths, topology, parsed("mqds", parse_mqds), parsed("hqds", parse_hqds))


def _choose(part: str, found: dict[str, list[Path]], root: Path | None) -> Path | None:
    """Of several dumps, the namesake of the other kind's only one. Of several topologies, none."""
    paths = found.get(part, [])
    others = [path for other in ("mqds", "hqds") if other != part for path in found.get(other, [])]
    if root and len(paths) > 1:
        if part == "topology" and others:
            return None
        if len(others) == 1:
            namesake = others[0].with_name(_NAME.sub(part, others[0].name))
            if namesake in paths:
                return namesake
        names = [str(path.relative_to(root)) for path in paths]
        shown = ", ".join(names[:6] + ["..."] * (len(names) > 6))
        way = "point --root at one machine's folder"
        if part != "topology":
            way = f"choose one, as in --{part} {names[0]}"
        raise InputError(f"{root} holds more than one {part} ({shown}); {way}")
    return paths[0] if paths else None


def _search(root: Path) -> dict[str, list[Path]]:
    if root.is_file():
        raise InputError(f"{root} is not a folder; unpack it, or name a dump with --mqds or --hqds")
    found: dict[str, list[Path]] = {}
    for part, path in _parts(root):
        found.setdefault(part, []).append(path)
    return found


def _parts(root: Path) -> Iterator[tuple[str, Path]]:
    folders, seen = deque([root]), set()
    while folders:
        folder = folders.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        if len(seen) > MOST_FOLDERS:
            raise InputError(
                f"{root} holds over {MOST_FOLDERS:,} folders; point --root at the saved one"
            )
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        if any(path.name.isdecimal() and any(path.glob("properties*")) for path in entries):
            yield "topology", folder
            entries = [path for path in entries if not path.name.isdecimal()]
        for path in entries:
            if path.is_dir():
                folders.append(path)
            elif (match := _NAME.search(path.name.lower())) and path.is_file():
                yield match[0], path
