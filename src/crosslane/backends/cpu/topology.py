"""The CPUs and the memory that this process may use, from Linux's /sys and /proc.

Elsewhere those files are absent, and the answers fall back to the whole machine.
"""

import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def allowed_cpus(root: Path = ROOT) -> list[int]:
    """The affinity mask, with one CPU of each core first, and their hyperthreads after."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))

    def rank_in_core(cpu: int) -> int:
        path = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        return sum(sibling < cpu for sibling in parse_cpu_list(_read(path)) & cpus)

    return sorted(cpus, key=lambda cpu: (rank_in_core(cpu), cpu))


def default_threads(root: Path = ROOT) -> int:
    """One for each allowed CPU, within the cgroup's quota.

    The quota is rounded down, because a process that overdraws it is stopped for up to 100 ms.
    """
    threads = len(allowed_cpus(root))
    for folder in _cgroups(root, "cpu"):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
            threads = min(threads, max(1, int(fields[0]) // int(fields[1])))
    return threads


def memory_bytes(root: Path = ROOT) -> int:
    limit = math.prod(os.sysconf(name) for name in ("SC_PAGE_SIZE", "SC_PHYS_PAGES"))
    for folder in _cgroups(root, "memory"):
        text = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if text.isdecimal():
            limit = min(limit, int(text))
    return limit


def numa_nodes(root: Path = ROOT) -> tuple[int, ...]:
    """The nodes that hold an allowed CPU."""
    cpus = set(allowed_cpus(root))
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    return tuple(
        sorted(int(f.name[4:]) for f in folders if cpus & parse_cpu_list(_read(f / "cpulist")))
    )


def pci_nodes(address: str, root: Path = ROOT) -> tuple[int, ...]:
    """The node that a PCI device hangs from, if the system knows."""
    node = _read(root / "sys/bus/pci/devices" / address / "numa_node")
    return (int(node),) if node.isdecimal() else ()


def cpus_near(nodes: Collection[int], root: Path = ROOT) -> tuple[int, ...]:
    """The allowed CPUs on those nodes. It is empty if that would be all of them, or none."""
    on_nodes = set[int]().union(
        *(parse_cpu_list(_read(root / f"sys/devices/system/node/node{n}/cpulist")) for n in nodes)
    )
    allowed = allowed_cpus(root)
    near = tuple(cpu for cpu in allowed if cpu in on_nodes)
    return near if len(near) < len(allowed) else ()


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """Keep this thread on those CPUs, if any. Memory that it touches first lands on their node."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):  # they may have left the process's cpuset since
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


def model_name(root: Path = ROOT) -> str | None:
    for line in _read(root / "proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return None


def parse_cpu_list(text: str) -> set[int]:
    """`0-2,8` is {0, 1, 2, 8}."""
    cpus: set[int] = set()
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in versions 1 and 2. Any of them can set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / folder


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
