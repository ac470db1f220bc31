"""What runs inside a contestant's process: the choice of its best setting, and the clock."""

import time
import traceback
from collections.abc import Iterator
from itertools import cycle
from statistics import median

import numpy as np
from numpy.typing import NDArray

from benchmarks import BenchmarkError, explain
from benchmarks.contestants import Call, Contestant, Setting
from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind, Workload

Trials = dict[str, float | str]


class Runner:
    """Each public method is one request to a worker."""

    def load(self, contestant: Contestant, checkpoint: Checkpoint, works: list[Workload]) -> None:
        """Export, load and compile. All workers do this at once, so nothing here is timed."""
        engine = contestant.load(checkpoint)
        self._settings = {kind: engine.settings(kind) for kind in {work.kind for work in works}}
        if contestant.compiles_on_first_use:
            for work in works:
                setting = self._settings[work.kind][0]
                for texts in work.checked_calls if work.kind is Kind.QUERY else work.calls:
                    setting.bind(texts)()

    def embed(self, texts: list[str]) -> NDArray[np.float32]:
        return _to_numpy(self._settings[Kind.BULK][0].bind(texts)())

    def tune(self, work: Workload, seconds: float) -> tuple[str, Trials, NDArray[np.float32]]:
        """Adopt the best setting. Return it, each one's seconds per text, and vectors to check."""
        settings = self._settings[work.kind]
        trials: Trials = {}
        best = settings[0]
        if len(settings) > 1:
            trials = {setting.name: _try(setting, work, seconds) for setting in settings}
            working = [setting for setting in settings if isinstance(trials[setting.name], float)]
            if not working:
                raise BenchmarkError(str(trials[best.name]))
            best = min(working, key=lambda setting: trials[setting.name])

        self._calls = cycle([best.bind(texts) for texts in work.calls])
        self._pause = work.pause
        vectors = np.concatenate([_to_numpy(next(self._calls)()) for _ in work.checked_calls])
        return best.name, trials, vectors[: len(work.checked_texts)]

    def measure(self, seconds: float) -> list[float]:
        return _time(self._calls, seconds, self._pause)


def _try(setting: Setting, work: Workload, seconds: float) -> float | str:
    texts = work.trial if work.trial and not setting.streams else work.calls[-1]
    try:
        calls = cycle([setting.bind(texts)])
        _time(calls, seconds / 2, 0)  # fills shape caches, and outlasts the last pool's spinning
        return median(_time(calls, seconds, work.pause)) / len(texts)
    except Exception as error:
        traceback.print_exc()
        return explain(error)


def _time(calls: Iterator[Call], seconds: float, pause: float) -> list[float]:
    """The duration of each call, of at least one, until `seconds` have passed."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while not durations or time.perf_counter() < deadline:
        call = next(calls)
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def _to_numpy(vectors: object) -> NDArray[np.float32]:
    return np.array(vectors.cpu().numpy() if hasattr(vectors, "cpu") else vectors, np.float32)
