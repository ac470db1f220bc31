"""The last five minutes, a point a second, for the status page."""

import math
from collections import Counter, deque
from itertools import takewhile

import orjson

from crosslane.server.record import Record

SPAN = 300  # seconds
_RECENT = 10  # points, over which the headline figures are taken
_STEPS = 16  # bins to a doubling of latency, so a percentile is within 2.2%

Figures = dict[str, float | None]


class _Tally:
    """Latencies are binned, so that a busy second costs no more to sum up than a quiet one."""

    def __init__(self) -> None:
        self.bins: Counter[int] = Counter()
        self.tokens = self.failed = 0
        self.seconds = 0.0

    def merge(self, other: "_Tally", sign: int) -> None:
        bins = self.bins
        for step, count in other.bins.items():
            bins[step] = bins.get(step, 0) + sign * count
        self.tokens += sign * other.tokens
        self.failed += sign * other.failed
        self.seconds += sign * other.seconds

    def figures(self) -> Figures:
        """Rates are for a second, and latencies in milliseconds."""
        bins, seconds = self.bins, self.seconds or 1.0
        total, seen = bins.total(), 0
        p50 = p99 = None
        for step in sorted(bins) if total else ():
            seen += bins[step]
            if p50 is None and 2 * seen >= total:
                p50 = _milliseconds(step)
            if 100 * seen >= 99 * total:
                p99 = _milliseconds(step)
                break
        return {
            "p50": p50,
            "p99": p99,
            "requests": round(total / seconds, 2),
            "tokens": round(self.tokens / seconds, 2),
            "failed": round(self.failed / seconds, 2),
        }


def _milliseconds(step: int) -> float:
    return round(1e3 * math.exp2(step / _STEPS), 3)


class _Priority:
    def __init__(self) -> None:
        self.open, self.recent = _Tally(), _Tally()
        self._closed: deque[_Tally] = deque()  # that `recent` is the sum of

    def close(self, seconds: float) -> Figures:
        tally, self.open = self.open, _Tally()
        tally.seconds = seconds
        self._closed.append(tally)
        self.recent.merge(tally, +1)
        if len(self._closed) > _RECENT:
            self.recent.merge(self._closed.popleft(), -1)
        return tally.figures()


class History:
    def __init__(self) -> None:
        self._online, self._offline = _Priority(), _Priority()
        self._points: deque[tuple[float, orjson.Fragment]] = deque(maxlen=2 * SPAN)

    def add(self, record: Record) -> None:
        tally = (self._offline if record.offline else self._online).open
        if record.status == 200:
            seconds = record.total
            if record.generated is not None:
                tally.tokens += record.generated
                if not record.offline:  # to its first token, which is what compares with a query
                    seconds = record.tokenizing + record.queueing
            tally.bins[round(_STEPS * math.log2(max(seconds, 1e-6)))] += 1
            tally.tokens += record.tokens
        else:
            tally.failed += 1

    def close(self, time: float, seconds: float, loads: dict[str, list[float]]) -> None:
        """Make a point of the `seconds` that end at `time`."""
        online, offline = self._online.close(seconds), self._offline.close(seconds)
        point = {"time": time, "online": online, "offline": offline, "load": loads}
        # A copy, since orjson's result keeps its whole buffer.
        self._points.append((time, orjson.Fragment(orjson.dumps(point).decode())))
        while self._points[0][0] <= time - SPAN:
            self._points.popleft()

    def since(self, time: float) -> list[orjson.Fragment]:
        newer = takewhile(lambda point: point[0] > time, reversed(self._points))
        return [point for _, point in newer][::-1]

    def recent(self) -> dict[str, Figures]:
        return {"online": self._online.recent.figures(), "offline": self._offline.recent.figures()}
