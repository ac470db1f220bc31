"""Runs the peer, a small batch, and then the large one in turn with an idle server."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from math import ceil

from benchmarks import BenchmarkError
from benchmarks.preemption.rounds import Window
from benchmarks.preemption.series import arrivals
from benchmarks.serving import tail
from benchmarks.serving.asker import announce
from benchmarks.serving.batch import client, corpus, summary
from benchmarks.serving.batch.peer import Embedded
from benchmarks.serving.batch.summary import ALONE, BESIDE, PEER, Peaks
from benchmarks.serving.samples import Vectors, few, pooled
from benchmarks.serving.site import PATIENCE, RAMP, Site
from benchmarks.serving.usage import peak_rss, stolen_seconds, usage
from benchmarks.serving.wire import Connection, embeddings

_SLOWEST = 3  # times the peer's seconds, after which a batch is given up
_ENOUGH = 0.9  # of a row's queries. The rest are not worth another run.
_MOST_RUNS = 8


@dataclass
class _Upload:
    """One input file, and what its runs have shown."""

    site: Site
    peer: Embedded
    peaks: Peaks = field(default_factory=dict)
    runs: list[float] = field(default_factory=list)  # seconds
    vectors: list[Vectors] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.limit = _SLOWEST * self.peer.seconds + PATIENCE
        with self._phase("upload"):
            self._id = client.upload(self.site.address, self.peer.given)

    def run(self) -> Window:
        with self._phase("run"):
            (start, end), self._output = client.run(self.site.address, self._id, self.limit)
        self.runs.append(end - start)
        return start, end

    def download(self) -> None:
        peer, lines = self.peer, client.download(self.site.address, self._output)
        with self._phase("download"), closing(lines):
            self.vectors.append(corpus.audit(peer.given, lines, peer.tokens, peer.width))

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        with peak_rss(self.site.server.process.pid) as peak:
            yield
        self.peaks[name] = max(self.peaks.get(name, 0), *peak)
        took = f"{time.monotonic() - start:.2f} s, peak RSS {peak[0] / 2**20:.0f} MiB"
        print(f"  {name} of {self.peer.given.lines:,} lines: {took}", flush=True)


def measure(site: Site) -> None:
    site.report.note("timing serving-batch")
    small, large = (_embed(site, part) for part in ("tenth", "whole"))
    before = _warm_up(site, small)
    tenth = _Upload(site, small)
    tenth.run()
    tenth.download()
    whole = _Upload(site, large)
    _in_turn(site, whole)
    uploads = [(each.peer.given, each.peaks) for each in (tenth, whole)]
    site.report.add(*summary.memory(site.model, before, uploads))

    check = site.check(few(tenth.vectors), whole.vectors[-1])
    rows = {
        PEER: summary.rate(large, [large.seconds], site.check(large.vectors)),
        BESIDE: summary.rate(large, whole.runs, check),
    }
    try:
        if rows[PEER].cost < summary.LEAST_SHARE * rows[BESIDE].cost:  # are the queries to blame?
            whole.run()
            whole.download()
            rows[ALONE] = summary.rate(large, whole.runs[-1:], site.check(whole.vectors[-1]))
    finally:
        site.report.add(*summary.rates(site.model, rows))


def _embed(site: Site, part: str) -> Embedded:
    done = site.peer.call(part, within=3 * PATIENCE * max(site.options.seconds, 1))
    print(f"  {PEER} of {done.given.lines:,} texts: {done.seconds:.2f} s", flush=True)
    return done


def _warm_up(site: Site, small: Embedded) -> int:
    """The RSS of a server that has done work at both priorities, but has never had a batch."""
    site.asker.call("block", site.address, site.queries(20), 0, within=PATIENCE)
    request = embeddings([*small.given.checked.values()], 0)
    with closing(Connection(site.address, 3 * PATIENCE)) as connection:  # it may compile kernels
        connection.exchange(request.data.replace(b"/v1", b"/offline/v1", 1)).require_ok()
    now = usage(site.server.process.pid)
    return now.rss + now.helpers_rss


def _in_turn(site: Site, whole: _Upload) -> None:
    """Idle rounds come first, last and between the runs, until both rows have their queries."""
    idle, beside = tail.Row(), tail.Row()
    wanted = ceil(tail.QUERIES * site.options.seconds)

    def rest_until(count: int) -> None:
        if (more := count - _asked(idle)) > 0:
            schedule = arrivals(tail.RATE, more, len(idle.rounds))
            print(f"  idle: {tail.run_round(site, idle, schedule)}", flush=True)

    try:
        rest_until(ceil(wanted / 4))
        for _ in range(_MOST_RUNS):
            _ask_beside(site, whole, beside)
            whole.download()
            if _asked(beside) >= _ENOUGH * wanted:
                break
            rest_until(_asked(beside))
        else:
            beside.check.problem = f"only {_asked(beside)} queries fell within the batches"
        rest_until(wanted)
    finally:  # so that an interrupted suite shows what it has
        rows = {tail.IDLE: idle, "beside the batch": beside}
        for row in rows.values():
            tail.check(site, row)
        site.report.add(*tail.summarize(site.model, rows, "serving-batch, queries"))


def _ask_beside(site: Site, whole: _Upload, row: tail.Row) -> None:
    """The queries start before the batch and outlast it. Those that were due within it count."""
    schedule = arrivals(tail.RATE, ceil(tail.RATE * (whole.limit + PATIENCE)), len(row.rounds))
    notice = site.folder / f"window-{len(whole.runs)}"
    request = "during", site.address, site.queries(len(schedule)), schedule, notice
    site.asker.send(*request, within=schedule[-1] + PATIENCE)
    time.sleep(RAMP)
    stolen = stolen_seconds()
    try:
        window = whole.run()
    except Exception:
        announce(notice, (0, 0))
        with suppress(BenchmarkError):  # or the next request would get this one's reply
            site.asker.receive()
        raise
    stolen = stolen_seconds() - stolen
    announce(notice, window)
    if (timed := site.asker.receive()).latency:
        row.spells.append((whole.peer.tokens, whole.runs[-1]))
        print(f"  beside it: {row.add(timed, stolen)}", flush=True)


def _asked(row: tail.Row) -> int:
    return len(pooled(row.rounds).latency)
