"""The CPU time and the memory of a server and its helpers, from /proc."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Event
from typing import NamedTuple

from benchmarks import BenchmarkError

_TICK, _PAGE = 1 / os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_LOOK_EVERY = 0.025  # seconds
_LOOKS_PER_SEARCH = 80  # for new helpers, which takes long enough to hold a query up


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
    server, *helpers = _family(pid).values()
    return Usage(
        time.monotonic(),
        len(helpers),
        server.cpu,
        _stat(Path(f"/proc/{pid}/task/{pid}")).cpu,
        sum(helper.cpu for helper in helpers),
        server.rss,
        sum(helper.rss for helper in helpers),
    )


@contextmanager
def peak_rss(pid: int) -> Iterator[list[int]]:
    """After the block, the list has the most that the server and its helpers held at once."""
    peak, over = [], Event()

    def watch() -> int:
        most = 0
        for step in count():
            is_last = over.is_set()
            if is_last or not step % _LOOKS_PER_SEARCH:
                members = [*_family(pid)]
            most = max(most, sum(map(_rss, members)))
            if is_last:
                break
            over.wait(_LOOK_EVERY)
        return most

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield peak
        finally:
            over.set()
    peak.append(watching.result())


def stolen_seconds() -> float:
    """So far, for which a hypervisor has kept this machine's CPUs waiting."""
    return int(Path("/proc/stat").read_text().split(maxsplit=9)[8]) * _TICK


def _family(pid: int) -> dict[int, _Stat]:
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
    return {member: stats[member] for member in family}


def _rss(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * _PAGE
    except OSError:  # it has ended
        return 0


def _stat(folder: Path) -> _Stat:
    # The name before these may hold spaces. proc(5) numbers them from 3.
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    parent, user, system, pages = (int(fields[number - 3]) for number in (4, 14, 15, 24))
    return _Stat(parent, (user + system) * _TICK, pages * _PAGE)
