"""The headers of a result, and the whole of a refusal."""

from itertools import count
from secrets import token_hex

import orjson

from crosslane.backends.sycl import discovery as sycl
from crosslane.server.faults import Dialect, Fault, Refusal
from crosslane.server.record import Record

Headers = list[tuple[bytes, bytes]]

_RUN, _numbers = token_hex(6), count(1)


def new_id() -> str:
    return f"{_RUN}-{next(_numbers)}"


def result_headers(record: Record) -> Headers:
    times = record.tokenizing, record.queueing, record.computing, record.total
    tokenize, queue, compute, total = (1000 * seconds for seconds in times)
    timing = b"tokenize;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, total;dur=%.3f"
    return [
        (b"x-priority", b"offline" if record.offline else b"online"),
        (b"x-lane", record.lane.encode() or b"none"),
        (b"server-timing", timing % (tokenize, queue, compute, total)),
        (b"x-total-time", b"%d" % total),
        (b"x-tokenization-time", b"%d" % tokenize),
        (b"x-queue-time", b"%d" % queue),
        (b"x-inference-time", b"%d" % compute),
        (b"x-compute-time", b"%d" % total),
        (b"x-compute-type", _compute_type(record.lane)),
        (b"x-compute-characters", b"%d" % record.characters),
        (b"x-compute-tokens", b"%d" % record.tokens),
        (b"x-truncated", b"%d" % record.truncated),
    ]


def _compute_type(lane: str) -> bytes:
    on_gpu = "cuda" in lane or any(map(sycl.is_gpu, lane.split("+")))
    return b"gpu+optimized" if on_gpu else b"cpu+optimized"


def stream_start(record: Record) -> dict[str, object]:
    """The ASGI message. Its times are those of the first token."""
    own = [
        (b"content-type", b"text/event-stream"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
        (b"x-request-id", record.id.encode()),
    ]
    return {"type": "http.response.start", "status": 200, "headers": own + result_headers(record)}


def refusal_reply(refusal: Refusal, dialect: Dialect, id_: str) -> tuple[int, Headers, bytes]:
    status, body = dialect.error(refusal, id_)
    headers = []
    if refusal.fault in (Fault.FULL, Fault.UNAVAILABLE):
        headers.append((b"retry-after", b"1"))
    elif refusal.fault is Fault.SLOW:
        headers.append((b"connection", b"close"))
    return status, headers, orjson.dumps(body)


def start(status: int, id_: str, size: int, headers: Headers) -> dict[str, object]:
    """The ASGI message."""
    own = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % size),
        (b"x-request-id", id_.encode()),
    ]
    return {"type": "http.response.start", "status": status, "headers": own + headers}
