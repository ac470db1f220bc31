"""Bulk clients, each of which sends its next request as soon as it has a reply."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

from benchmarks.models import Checkpoint
from benchmarks.preemption.rounds import Worked
from benchmarks.prose import Prose
from benchmarks.serving.samples import Loaded, few
from benchmarks.serving.wire import READ_SECONDS, Address, Connection, Reply, Request, embeddings

_CORES = 4
_OWN_REQUESTS = 2  # that each client has to itself, so that no two in flight are the same


class Shape(NamedTuple):
    inputs: int  # in a request
    length: int  # of each, in tokens
    clients: int

    def __str__(self) -> str:
        return f"{self.inputs} x {self.length} tokens"


class Loader:
    """Each public method is one request."""

    def open(self, checkpoint: Checkpoint, shapes: Iterable[Shape]) -> None:
        self._cores = sorted(os.sched_getaffinity(0))[-_CORES:]
        os.sched_setaffinity(0, self._cores)  # the clients' threads inherit it
        prose = Prose(checkpoint.tokenizer(), "serving bulk")
        self._pools = {shape: write(prose, shape) for shape in shapes}

    def saturate(
        self, address: Address, shape: Shape, until: float, patience: float = READ_SECONDS
    ) -> Loaded:
        """Requests that are in flight at `until` are waited for, so the server is left idle."""
        finished, lanes = [], []

        def keep_asking(requests: list[Request]) -> tuple[Request, Reply]:
            with closing(Connection(address, patience)) as connection:
                for request in cycle(requests):
                    reply = connection.exchange(request.data)
                    now = time.monotonic()
                    reply.require(request, "offline")
                    finished.append((now, int(reply.headers["x-compute-tokens"])))
                    lanes.append(reply.headers["x-lane"])
                    if now >= until:
                        break
            return request, reply

        began, used = time.monotonic(), time.process_time()
        with ThreadPoolExecutor(shape.clients) as pool:
            last = list(pool.map(keep_asking, self._pools[shape]))
        cpus = (time.process_time() - used) / (time.monotonic() - began)
        vectors = few(reply.vectors(request) for request, reply in last)
        return Loaded(Worked(began, finished), vectors, Counter(lanes), cpus, len(self._cores))


def write(prose: Prose, shape: Shape) -> list[list[Request]]:
    """Each client's requests. No text is in two of them."""
    inputs, length, clients = shape
    return [
        [embeddings(prose.write([length] * inputs), length * inputs) for _ in range(_OWN_REQUESTS)]
        for _ in range(clients)
    ]
