"""Watching, holding and breaking the lanes under a Model."""

import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import product
from threading import Event

import numpy as np

from crosslane.errors import DeviceError

BOTH = "cpu,reference"  # the NumPy back end stands in for a GPU
QUICK = {"num_hidden_layers": 1, "hidden_act": "relu"}  # a checkpoint that NumPy runs quickly
PATIENCE = 60.0  # seconds; only a hang takes so long

_WORDS = ("the", "cat", "dog", "sat", "on", "mat", "river", "bank")
QUERIES = [" ".join(words) for words in product(_WORDS, repeat=3)]
QUERY_TOKENS = 5
BULK = [f"{query} " * 15 for query in QUERIES[:200]]  # several batches, on one thread


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def until(condition):
    """For what the engine gives no signal of."""
    limit = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < limit, "it never happened"
        time.sleep(0.001)


def until_queued(model, queries):
    until(lambda: model.status().queued_tokens == queries * QUERY_TOKENS)


def stations(model):
    """Those of its first plan, in order, and then the rest."""
    plans = model._deployment.every_plan
    return list(dict.fromkeys(stage.station for plan in plans for stage in plan.stages))


def until_idle(model):
    until(lambda: not any(s.running or s.queues or s.arrived for s in stations(model)))


class Lanes:
    """Stands before every lane. A device is "cpu", or "gpu" for any other."""

    def __init__(self, run_timed):
        self.ran = defaultdict(list)  # by device, the batches that it has finished
        self.broken = set()
        self.unwatched = []  # batches that are left out of `ran`
        self.before = lambda device, batch: None  # on the thread that runs the batch
        self.after = lambda: None  # before the engine hears of its end
        self._run_timed = run_timed

    def run_timed(self, lane, batch, rows=None):
        device = "cpu" if ".cpu." in type(lane).__module__ else "gpu"
        self.before(device, batch)
        if device in self.broken:
            raise DeviceError(f"the {device} fell off the bus")
        result = self._run_timed(lane, batch, rows)
        if not any(batch is other for other in self.unwatched):
            self.ran[device].append(batch)
        self.after()
        return result

    def sequences(self, device="cpu"):
        return [batch.sequence_count for batch in self.ran[device]]

    @contextmanager
    def held(self):
        """No batch runs until the block ends. Yields an Event that is set once one is waiting."""
        reached, released = Event(), Event()

        def wait(*_):
            reached.set()
            assert released.wait(PATIENCE)

        self.before = wait
        try:
            yield reached
        finally:
            released.set()
