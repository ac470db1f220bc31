"""A model with no pooling, which gives a vector for each token.

Few users want that, so it is compiled when first used. It goes round the scheduler, whose requests
have one row for each sequence, but it holds the gate, or waits at it, like any other lane.
"""

from collections.abc import Callable
from threading import Lock

from crosslane.backends import Backend, Lane
from crosslane.program import Batch, Floats, Pool, Program
from crosslane.program.cuts import cut


class TokenLanes:
    def __init__(self, backend: Backend, read: Callable[[], Program], max_tokens: int) -> None:
        self._backend, self._read, self._max_tokens = backend, read, max_tokens
        self._lock = Lock()
        self._lanes: tuple[Lane, Lane] | None = None

    def run(self, batch: Batch, offline: bool) -> Floats:
        with self._lock:
            self._lanes = self._lanes or self._compile()
        return self._lanes[offline].run(batch)

    def _compile(self) -> tuple[Lane, Lane]:
        whole = self._read()
        body, _ = cut(whole, next(at for at, op in enumerate(whole.ops) if isinstance(op, Pool)))
        lanes = [self._backend.compile(body, self._max_tokens)]
        try:
            lanes.append(self._backend.compile_offline(body, lanes[0]))
            for lane in lanes:
                lane.warm()
        except BaseException:
            for lane in reversed(lanes):
                lane.close()
            raise
        return lanes[0], lanes[1]
