"""Twice the server's capacity for ten minutes: is all answered or refused, in flat memory?"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from benchmarks import BenchmarkError
from benchmarks.preemption.records import Summary, Table
from benchmarks.report import show_cost
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.serving.flood import ANSWERED, MIX, REFUSED, Fate
from benchmarks.serving.samples import ms
from benchmarks.serving.site import Site
from benchmarks.serving.usage import Usage, usage
from crosslane.server.settings import Limits

_SECONDS, _CAPACITY_SECONDS = 600, 30  # for each of --seconds
_LEAST_CAPACITY_SECONDS = 3
_OVERLOAD = 2
_DRAIN_PACE, _GRACE = 0.5, 30  # of the capacity, and seconds more
_FLAT = 1.05
_MOST_SERVED = 1.25  # times the capacity. Past that, it was measured too low for this to be a soak.
_PARTS, _SAMPLES = 10, 30  # of the run, and of the memory in each part


def measure(site: Site) -> None:
    seconds, note = _SECONDS * site.options.seconds, site.report.note
    # The drain is at most what was offered, at its pace. --timeout is for far shorter steps.
    limit = seconds * (1 + 2 * _OVERLOAD / _DRAIN_PACE) + _GRACE + site.launcher.timeout
    launcher = replace(site.launcher, timeout=limit)
    flood = site.hire("flood:Flood", site.checkpoint, site.address, launcher=launcher)
    flood.receive()
    brief = max(_CAPACITY_SECONDS * site.options.seconds, _LEAST_CAPACITY_SECONDS)
    capacity = flood.call("capacity", brief, within=brief + site.launcher.timeout)
    note(
        f"the capacity is {_rate(capacity)}; offering {_OVERLOAD} times that for {seconds:.0f} s, "
        f"which would fill the default queue in about {Limits().queue / capacity:.0f} s"
    )
    flood.send("offer", _OVERLOAD * capacity, seconds, _DRAIN_PACE * capacity, _GRACE)
    memory = _watch(site.server.process.pid, seconds)
    note(
        f"draining, for at most the time that the unanswered tokens take at {_DRAIN_PACE:.0%} of "
        f"the capacity, and {_GRACE} s more; a request that has no reply by then has failed"
    )
    fates = flood.receive()
    try:
        check = site.check(flood.call("vectors"))
    except BenchmarkError as error:
        check = Figure(problem=str(error))
    site.report.add(*summarize_requests(site.model, fates, memory, capacity, check))
    site.report.add(*summarize_memory(site.model, fates, memory))


def summarize_requests(
    model: str, fates: Sequence[Fate], memory: Sequence[Usage], capacity: float, check: Figure
) -> Summary:
    start, end = memory[0].at, memory[-1].at
    failures = Counter(fate.outcome for fate in fates if fate.outcome not in (ANSWERED, REFUSED))
    offered = sum(fate.tokens for fate in fates) / (end - start)
    served = sum(f.tokens for f in fates if f.outcome == ANSWERED and f.ended <= end)
    served /= end - start
    figure = replace(check, cost=1 - failures.total() / len(fates), unit=Unit.SHARE)
    figure.setting = (
        f"offered {offered / capacity:.2f} times the capacity; served "
        f"{served / capacity:.2f} times; drained in "
        f"{max(max(fate.ended for fate in fates) - end, 0):.0f} s; "
        f"driver late p99 {ms([fate.sent - fate.due for fate in fates], 99)} ms"
    )
    if failures:
        figure.problem = "; ".join(f"{count:,} x {why}" for why, count in failures.most_common(3))
    elif served > _MOST_SERVED * capacity:
        figure.problem = figure.problem or "the capacity was measured too low; was the CPU busy?"
    table = [("inputs", "sent", "200", "429", "failed", "200's p50 ms", "p99", "429's p99")]
    table += [_cells(inputs, [f for f in fates if f.inputs == inputs]) for inputs in MIX]
    key = Key("serving-soak, requests", model, "answered or refused")
    return {key: figure}, [Target(key, Rule.FLOOR, 1, unit=Unit.SHARE)], table


def summarize_memory(model: str, fates: Sequence[Fate], memory: Sequence[Usage]) -> Summary:
    """The last fifth is held to the earliest that began with the queue full."""
    key, start = partial(Key, "serving-soak, memory", model), memory[0].at
    filled = min((fate.ended for fate in fates if fate.outcome == REFUSED), default=float("inf"))
    *earlier, last = _split(memory, 5)
    figures = {key("last fifth"): Figure(_mean(last), Unit.BYTES)}
    if full := [fifth for fifth in earlier if fifth[0].at >= filled]:
        first, *_, final = (sample.at - start for sample in full[0])
        setting = f"from {first:.0f} to {final:.0f} s; the first 429 was at {filled - start:.0f} s"
        baseline = Figure(_mean(full[0]), Unit.BYTES, setting=setting)
    else:
        way_out = "raise --seconds, or pass --server-flags '--max-queue TOKENS'"
        baseline = Figure(problem=f"the queue was not full for the last two fifths; {way_out}")
    figures[rival := key("first fifth with a full queue")] = baseline
    target = Target(key("last fifth"), Rule.GROWTH, _FLAT, (rival,))
    return figures, [target], _over_time(fates, memory)


def _watch(pid: int, seconds: float) -> list[Usage]:
    memory, steps = [usage(pid)], _PARTS * _SAMPLES
    for step in range(1, steps + 1):
        time.sleep(max(memory[0].at + seconds * step / steps - time.monotonic(), 0))
        memory.append(now := usage(pid))
        if step % _SAMPLES == 0:
            print(f"  {now.at - memory[0].at:.0f} s: {_mib(_mean([now]))}", flush=True)
    return memory


def _over_time(fates: Sequence[Fate], memory: Sequence[Usage]) -> Table:
    table = [("until", "server's RSS", "helpers'", "helpers", "peak of both", "requests waiting")]
    for part in _split(memory, _PARTS):
        end = part[-1]
        sizes = fmean(each.rss for each in part), fmean(each.helpers_rss for each in part)
        peak = max(each.rss + each.helpers_rss for each in part)
        waiting = sum(fate.sent <= end.at < fate.ended for fate in fates)
        when = f"{end.at - memory[0].at:.0f} s"
        table.append((when, *map(_mib, sizes), str(end.helpers), _mib(peak), f"{waiting:,}"))
    return table


def _cells(inputs: int, fates: Sequence[Fate]) -> tuple[str, ...]:
    answered, refused = (
        [fate.ended - fate.due for fate in fates if fate.outcome == outcome]
        for outcome in (ANSWERED, REFUSED)
    )
    counts = len(fates), len(answered), len(refused), len(fates) - len(answered) - len(refused)
    times = ms(answered, 50), ms(answered, 99), ms(refused, 99)
    return str(inputs), *(f"{count:,}" for count in counts), *times


def _split(memory: Sequence[Usage], parts: int) -> list[Sequence[Usage]]:
    return [memory[len(memory) * i // parts : len(memory) * (i + 1) // parts] for i in range(parts)]


def _mean(memory: Sequence[Usage]) -> float:
    return fmean(sample.rss + sample.helpers_rss for sample in memory)


def _mib(size: float) -> str:
    return show_cost(size, Unit.BYTES)


def _rate(tokens: float) -> str:
    return show_cost(1 / tokens, Unit.SECONDS_PER_TOKEN)
