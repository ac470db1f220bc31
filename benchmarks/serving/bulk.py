"""The bulk rate over HTTP, from text to base64, and the CPU time that it takes."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.pipeline.rig import show_routes
from benchmarks.preemption.records import Table
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.serving.loader import Shape
from benchmarks.serving.site import Site
from benchmarks.serving.usage import usage

_LEAST = {50: 1.4e6, 512: 1.7e6}  # tokens a second, for each length of input
_SECONDS = 4  # for each length, and each of --seconds
_OVERRUN = 0.1  # so that the load has not begun to drain when the timing ends


def measure(site: Site) -> None:
    for shape in site.shapes:
        key = Key(f"serving-bulk, {shape}", site.model, "crosslane")
        try:
            figure, table = _run(site, shape)
        except BenchmarkError as error:
            figure, table = Figure(problem=str(error)), []
        target = Target(key, Rule.CEILING, 1 / _LEAST[shape.length], unit=Unit.SECONDS_PER_TOKEN)
        site.report.add({key: figure}, [target], table)


def _run(site: Site, shape: Shape) -> tuple[Figure, Table]:
    """The rounds are parts of one run, since each run has to fill the server and drain it."""
    seconds, pid = _SECONDS * site.options.seconds, site.server.process.pid
    with site.saturated(shape, seconds + _OVERRUN) as result:
        before = usage(pid)
        time.sleep(seconds)
        after = usage(pid)
    (loaded,) = result
    edges = np.linspace(before.at, after.at, site.options.rounds + 1)
    spells = map(loaded.worked.within, [(before.at, after.at), *pairwise(edges)])
    cost, *rounds = (spent / tokens for tokens, spent in spells)
    setting = f"{shape.clients} clients; requests: {show_routes(loaded.lanes)}"
    figure = site.check(loaded.vectors)
    figure = replace(figure, cost=cost, unit=Unit.SECONDS_PER_TOKEN, rounds=rounds, setting=setting)

    wall = after.at - before.at
    shares = {
        "the server's process": (after.cpu - before.cpu) / wall,
        "of that, its main thread": (after.main_thread_cpu - before.main_thread_cpu) / wall,
        f"its {after.helpers} helpers": (after.helpers_cpu - before.helpers_cpu) / wall,
        f"the clients, held to {loaded.cores} cores": loaded.cpus,
    }
    return figure, [("CPU time", "of one core"), *((n, f"{s:.0%}") for n, s in shares.items())]
