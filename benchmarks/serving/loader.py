"""Bulk clients, each of which sends its next request as soon as it has a reply."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle

from benchmarks.models import Checkpoint
from benchmarks.preemption.rounds import Worked
from benchmarks.prose import Prose
from benchmarks.serving.samples import Loaded, few
from benchmarks.serving.wire import Address, Connection, Reply, Request, embeddings

INPUTS = 256  # in a request
_CORES = 4
_OWN_REQUESTS = 2  # that each client has to itself, so that no two in flight are the same


class Loader:
    """Each public method is one request."""

    def open(self, checkpoint: Checkpoint, clients: Mapping[int, int]) -> None:
        """`clients` has their number for each length of input."""
        self._cores = sorted(os.sched_getaffinity(0))[-_CORES:]
        os.sched_setaffinity(0, self._cores)  # the clients' threads inherit it
        prose = Prose(checkpoint.tokenizer(), "serving bulk")
        self._pools = {length: write(prose, length, count) for length, count in clients.items()}

    def saturate(self, address: Address, length: int, until: float) -> Loaded:
        """Requests that are in flight at `until` are waited for, so the server is left idle."""
        finished, lanes = [], []

        def keep_asking(requests: list[Request]) -> tuple[Request, Reply]:
            with closing(Connection(address)) as connection:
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
        with ThreadPoolExecutor(len(self._pools[length])) as pool:
            last = list(pool.map(keep_asking, self._pools[length]))
        cpus = (time.process_time() - used) / (time.monotonic() - began)
        vectors = few(reply.vectors(request) for request, reply in last)
        return Loaded(Worked(began, finished), vectors, Counter(lanes), cpus, len(self._cores))


def write(prose: Prose, length: int, clients: int) -> list[list[Request]]:
    """Each client's requests. No text is in two of them."""
    return [
        [embeddings(prose.write([length] * INPUTS), length * INPUTS) for _ in range(_OWN_REQUESTS)]
        for _ in range(clients)
    ]
