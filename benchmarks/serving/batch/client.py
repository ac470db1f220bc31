"""The Files and Batches APIs. Neither file is ever held whole."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from itertools import chain
from typing import Any

from benchmarks import BenchmarkError
from benchmarks.preemption.rounds import Window
from benchmarks.serving.batch.corpus import ENDPOINT, Input
from benchmarks.serving.wire import READ_SECONDS, Address

_POLL = 0.1  # seconds. The batch is charged for the wait.
_RUNNING = "validating", "in_progress", "finalizing"
_BOUNDARY = "0f6c1d7e5b3a49c28d41e7a9b05c3f62"
_PART = f"--{_BOUNDARY}\r\ncontent-disposition: form-data; name="
_HEAD = f'{_PART}"purpose"\r\n\r\nbatch\r\n{_PART}"file"; filename="input.jsonl"\r\n\r\n'.encode()
_TAIL = f"\r\n--{_BOUNDARY}--\r\n".encode()


def upload(address: Address, given: Input) -> str:
    """The file's id."""
    headers = {
        "content-type": f"multipart/form-data; boundary={_BOUNDARY}",
        "content-length": str(len(_HEAD) + given.size + len(_TAIL)),
    }
    with _connect(address) as connection, given.path.open("rb") as file:
        body = chain([_HEAD], iter(partial(file.read, 2**16), b""), [_TAIL])
        return json.load(_ask(connection, "/v1/files", body, headers))["id"]


def run(address: Address, file_id: str, limit: float) -> tuple[Window, str]:
    """From before a batch is created until it is seen to be complete, and its output's id."""
    asked = {"input_file_id": file_id, "endpoint": ENDPOINT, "completion_window": "24h"}
    with _connect(address) as connection:
        start, headers = time.monotonic(), {"content-type": "application/json"}
        batch = json.load(_ask(connection, "/v1/batches", json.dumps(asked).encode(), headers))
        path = f"/v1/batches/{batch['id']}"
        try:
            while not is_complete(batch):
                if time.monotonic() > start + limit:
                    counts = batch["request_counts"]
                    raise BenchmarkError(f"the batch was not done in {limit:.0f} s: {counts}")
                time.sleep(_POLL)
                batch = json.load(_ask(connection, path))
        except BenchmarkError:
            if batch["status"] in _RUNNING:  # or the next suite would run beside it
                connection.request("POST", f"{path}/cancel")
                connection.getresponse().read()
            raise
        return (start, time.monotonic()), batch["output_file_id"]


def is_complete(batch: dict[str, Any]) -> bool:
    """Raise as soon as it is plain that not every line will succeed."""
    if batch["errors"]:
        raise BenchmarkError(f"the batch has an error: {batch['errors']['data'][0]['message']}")
    if batch["status"] not in (*_RUNNING, "completed"):
        raise BenchmarkError(f"the batch is {batch['status']}")
    return batch["status"] == "completed"


def download(address: Address, file_id: str) -> Iterator[bytes]:
    """Its lines."""
    with _connect(address) as connection:
        yield from _ask(connection, f"/v1/files/{file_id}/content")


def _connect(address: Address) -> closing[HTTPConnection]:
    return closing(HTTPConnection(*address, timeout=READ_SECONDS))


def _ask(
    connection: HTTPConnection,
    path: str,
    body: bytes | Iterable[bytes] | None = None,
    headers: dict[str, str] | None = None,
) -> HTTPResponse:
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    if (reply := connection.getresponse()).status != 200:
        said = reply.read()[:150].decode(errors="replace")
        raise BenchmarkError(f"{path} answered {reply.status}: {said}")
    return reply
