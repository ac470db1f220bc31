"""Just enough HTTP/1.1, so that the client is not what is measured."""

import base64
import json
import re
import socket
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from benchmarks import BenchmarkError
from crosslane.program import Floats

Address = tuple[str, int]

END_OF_HEAD = b"\r\n\r\n"
PING = b"GET /ping HTTP/1.1\r\nhost: localhost\r\n\r\n"
READ_SECONDS = 15  # the most, for any one read or write
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_TIMING = re.compile(r"(\w+);dur=([\d.]+)")


class Request(NamedTuple):
    texts: list[str]
    tokens: int  # that they were written to hold
    data: bytes


def embeddings(texts: list[str], tokens: int) -> Request:
    """As the `openai` client sends it, with nothing to say its priority."""
    content = {"input": texts, "model": "any", "encoding_format": "base64"}
    body = json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
    head = (
        "POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}"
    )
    return Request(texts, tokens, head.encode() + END_OF_HEAD + body)


@dataclass
class Reply:
    """Nothing is decoded until it is asked for, which is after the clock has stopped."""

    head: bytes
    body: bytes | bytearray

    @property
    def status(self) -> int:
        return int(self.head.split(maxsplit=2)[1])

    @cached_property
    def headers(self) -> dict[str, str]:
        fields = (line.partition(":") for line in self.head.decode("latin-1").split("\r\n")[1:])
        return {name.lower(): value.strip() for name, _, value in fields}

    @property
    def timings(self) -> dict[str, float]:
        """The server's own, in seconds."""
        found = _TIMING.findall(self.headers["server-timing"])
        return {name: float(ms) / 1e3 for name, ms in found}

    def require_ok(self) -> None:
        if self.status != 200:
            said = self.body[:150].decode(errors="replace")
            raise BenchmarkError(f"the server answered {self.status}: {said}")

    def require(self, request: Request, priority: str | None = None) -> None:
        """Raise unless the headers say that all of the work was done, and at that priority."""
        self.require_ok()
        if (tokens := int(self.headers["x-compute-tokens"])) != request.tokens:
            raise BenchmarkError(f"the server counted {tokens:,} tokens, not {request.tokens:,}")
        if priority not in (None, given := self.headers["x-priority"]):
            raise BenchmarkError(f"a request was served {given}, not {priority}")

    def vectors(self, request: Request) -> dict[str, Floats]:
        """By their texts."""
        data = json.loads(self.body)["data"]
        if [item["index"] for item in data] != [*range(len(request.texts))]:
            raise BenchmarkError("a reply does not have one vector for each input, in order")
        rows = (np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data)
        return dict(zip(request.texts, rows, strict=True))


def body_length(head: bytes) -> int:
    if (found := _LENGTH.search(head)) is None:
        raise BenchmarkError("a reply has no content-length")
    return int(found[1])


class Connection:
    """Blocking, and kept alive."""

    def __init__(self, address: Address, patience: float = READ_SECONDS) -> None:
        self._socket = socket.create_connection(address, patience)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def exchange(self, request: bytes) -> Reply:
        """Return once the last byte of the reply has come."""
        self._socket.sendall(request)
        start = b""
        while END_OF_HEAD not in start:
            start += self._socket.recv(2**14) or _closed()
        head, _, first = start.partition(END_OF_HEAD)
        if (filled := len(first)) == (length := body_length(head)):
            return Reply(head, first)
        body = bytearray(length)
        view = memoryview(body)
        view[:filled] = first
        while filled < length:
            filled += self._socket.recv_into(view[filled:]) or _closed()
        return Reply(head, body)

    def close(self) -> None:
        self._socket.close()


def _closed() -> None:
    raise BenchmarkError("the server closed a connection before the end of its reply")
