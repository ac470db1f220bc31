"""What HTTP adds to a lone query's median. The two sides take turns in short blocks."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from statistics import median

from benchmarks.results import Key, Rule, Target
from benchmarks.serving.asker import WARMING
from benchmarks.serving.samples import Timed, ms, pooled
from benchmarks.serving.site import PATIENCE, Site
from benchmarks.suites import GAP_SECONDS

_MOST_ADDED = 0.5e-3
# The pause before each query, and the queries on each side for each of --seconds.
_PACES = {
    "back to back": (0.0, 900),
    "10 ms gaps": (GAP_SECONDS, 144),
    "60 ms gaps": (0.06, 54),  # past --stand-by, so the server sleeps too
}
_BLOCKS = 2  # on each side, in a round
_STAGES = ("tokenize", "queue", "compute", "total")
_HEADER = ("ms", "calls", "p50", "p99", *(f"{stage} p50" for stage in _STAGES), "lanes")
_HTTP, _DIRECT, _PING = "POST /v1/embeddings", "Model.embed", "GET /ping"


def measure(site: Site) -> None:
    site.direct.call("load")
    for pace, (pause, queries) in _PACES.items():
        blocks = _BLOCKS * site.options.rounds
        size = ceil(queries * site.options.seconds / blocks)
        _block(site, _HTTP, 4 * WARMING, 0)
        _block(site, _DIRECT, 4 * WARMING, 0)
        sides: dict[str, list[Timed]] = {_HTTP: [], _DIRECT: [], _PING: []}
        for index in range(blocks):
            for side in [*sides][:: -1 if index % 2 else 1]:
                count = ceil(size / 3) if side == _PING else size
                sides[side].append(_block(site, side, count, pause))

        whole = {side: pooled(timed) for side, timed in sides.items()}
        rounds = [
            added(sides[_HTTP][at : at + _BLOCKS], sides[_DIRECT][at : at + _BLOCKS])
            for at in range(0, blocks, _BLOCKS)
        ]
        check = site.check(whole[_HTTP].vectors, whole[_DIRECT].vectors)
        figure = replace(check, cost=added(sides[_HTTP], sides[_DIRECT]), rounds=rounds)
        work = f"serving-overhead, {'GPU' if site.on_gpu else 'CPU'}, {pace}"
        key = Key(work, site.model, "added by HTTP")
        table = [_HEADER, *(_cells(side, timed) for side, timed in whole.items())]
        site.report.add({key: figure}, [Target(key, Rule.CEILING, _MOST_ADDED)], table)


def added(over_http: Sequence[Timed], direct: Sequence[Timed]) -> float:
    return median(pooled(over_http).latency) - median(pooled(direct).latency)


def _block(site: Site, side: str, count: int, pause: float) -> Timed:
    count, limit = count + WARMING, count * (pause + 0.01) + PATIENCE
    if side == _PING:
        return site.asker.call("pings", site.address, count, pause, within=limit)
    if side == _HTTP:
        return site.asker.call("block", site.address, site.queries(count), pause, within=limit)
    return site.direct.call("block", site.queries(count), pause, within=limit)


def _cells(side: str, timed: Timed) -> tuple[str, ...]:
    times = ms(timed.latency, 50), ms(timed.latency, 99)
    stages = (ms(timed.stage(stage), 50) for stage in _STAGES)
    lanes = (f"{n / timed.lanes.total():.0%} on {lane}" for lane, n in timed.lanes.most_common())
    return side, f"{len(timed.latency):,}", *times, *stages, ", ".join(lanes)
