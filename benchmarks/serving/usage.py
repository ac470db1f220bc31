"""The CPU time and the memory of a server and its helpers, from /proc."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks import BenchmarkError

_TICK, _PAGE = 1 / os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


class _Stat(NamedTuple):
    parent: int
    cpu: float
    rss: int


class Usage(NamedTuple):
    at: float
    helpers: int
    # Seconds so far.
    cpu: float
    main_thread_cpu: float
    helpers_cpu: float
    # Bytes. A page that two processes share counts twice.
    rss: int
    helpers_rss: int


def usage(pid: int) -> Usage:
    """Every descendant counts as a helper. They are not in the server's process group."""
    stats = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            stats[int(folder.name)] = _stat(folder)
    if pid not in stats or not stats[pid].rss:
        raise BenchmarkError("the server has ended")
    family = [pid]
    for member in family:
        family += [child for child, stat in stats.items() if stat.parent == member]
    server, *helpers = (stats[member] for member in family)
    return Usage(
        time.monotonic(),
        len(helpers),
        server.cpu,
        _stat(Path(f"/proc/{pid}/task/{pid}")).cpu,
        sum(helper.cpu for helper in helpers),
        server.rss,
        sum(helper.rss for helper in helpers),
    )


def stolen_seconds() -> float:
    """So far, for which a hypervisor has kept this machine's CPUs waiting."""
    return int(Path("/proc/stat").read_text().split(maxsplit=9)[8]) * _TICK


def _stat(folder: Path) -> _Stat:
    # The name before these may hold spaces. proc(5) numbers them from 3.
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    parent, user, system, pages = (int(fields[number - 3]) for number in (4, 14, 15, 24))
    return _Stat(parent, (user + system) * _TICK, pages * _PAGE)
