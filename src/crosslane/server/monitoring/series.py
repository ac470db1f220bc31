"""Counts that grow with each request, and their lines in Prometheus's text format.

These are most of a scrape's lines. prometheus_client escapes every label of every line each time,
which would hold the event loop for milliseconds. Here that is done once, and a scrape fills it in.
"""

from bisect import bisect_left
from itertools import accumulate


def encodable(name: str) -> str:
    """A name from the command line has lone surrogates if it was not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def heading(name: str, kind: str, meaning: str) -> bytes:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n".encode()


def _template(name: str, labels: dict[str, str]) -> str:
    pairs = ",".join(f'{label}="{_escaped(value)}"' for label, value in labels.items())
    return f"{name}{{{pairs}}}".replace("%", "%%") + " %r\n"


def _escaped(value: str) -> str:
    return encodable(value).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


class Count:
    __slots__ = ("_template", "value")

    def __init__(self, name: str, **labels: str) -> None:
        self._template = _template(name, labels).encode()
        self.value = 0

    def lines(self) -> bytes:
        return self._template % self.value


class Histogram:
    __slots__ = ("_bounds", "_counts", "_lines", "_sum", "_template")

    def __init__(self, name: str, bounds: tuple[float, ...], **labels: str) -> None:
        bucket = _template(f"{name}_bucket", labels | {"le": ""}).removesuffix('"} %r\n')
        lines = [f'{bucket}{bound}"}} %r\n' for bound in (*map(float, bounds), "+Inf")]
        lines += _template(f"{name}_count", labels), _template(f"{name}_sum", labels)
        self._template, self._lines = "".join(lines).encode(), b""
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._lines = b""

    def lines(self) -> bytes:
        if not self._lines:
            counts = list(accumulate(self._counts))
            self._lines = self._template % (*counts, counts[-1], float(self._sum))
        return self._lines
