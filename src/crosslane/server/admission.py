"""Which requests there is room for. Each priority is counted apart from the other.

A request's claim grows as more is known of it: its body as it arrives, then its place at a
priority, and then its tokens, any pixels, and the rows that will come back.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from crosslane.server.faults import Fault, Refusal
from crosslane.server.intake import queue_is_full
from crosslane.server.settings import Limits

_LEAST_MEMORY = 2**30  # bytes
_ALWAYS_READ = 2**16  # bytes of a body, so that uploads cannot crowd out a query


class Queue(NamedTuple):
    model: str
    offline: bool
    is_short: bool  # short queries pass large online requests, so they are counted apart


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.memory = limits, max(_LEAST_MEMORY, 8 * limits.body)
        self.arriving = 0  # bytes
        self.requests, self.bytes = [0, 0], [0, 0]  # online, and offline
        self.tokens: Counter[Queue] = Counter()
        self.choices: Counter[tuple[str, bool]] = Counter()  # by generator, and whether offline

    def full_queues(self) -> tuple[tuple[str, bool], ...]:
        """Of those that large requests join."""
        full = (queue for queue, held in self.tokens.items() if held >= self.limits.queue)
        return tuple((queue.model, queue.offline) for queue in full if not queue.is_short)


class Claim:
    __slots__ = ("_bytes", "_offline", "_queue", "_room", "_tokens")

    def __init__(self, admission: Admission) -> None:
        self._room, self._bytes, self._tokens = admission, 0, 0
        self._offline: bool | None = None
        self._queue: Queue | None = None

    def arrive(self, size: int) -> None:
        room = self._room
        self._bytes += size
        room.arriving += size
        if self._bytes > _ALWAYS_READ and room.arriving > room.memory:
            raise Refusal(Fault.FULL, "too many large bodies are arriving; try again later")

    def enter(self, offline: bool) -> None:
        """Again, if the body turns out to ask for the other priority."""
        if offline == self._offline:
            return
        room, size = self._room, self._bytes
        if room.requests[offline] >= room.limits.requests or room.bytes[offline] >= room.memory:
            raise self._busy(offline)
        self.release()
        self._offline, self._bytes = offline, size
        room.requests[offline] += 1
        room.bytes[offline] += size

    def queue(self, model: str, tokens: int, size: int, is_short: bool) -> int:
        """A queue with any room takes a request of any size. Returns its tokens after that."""
        room, offline = self._room, self._offline
        assert offline is not None
        queue = Queue(model, offline, is_short and not offline)
        if room.tokens[queue] >= room.limits.queue:
            raise queue_is_full(model, offline)
        if room.bytes[offline] - self._bytes >= room.memory:
            raise self._busy(offline)
        self._queue, self._tokens = queue, tokens
        self._bytes += size
        room.tokens[queue] += tokens
        room.bytes[offline] += size
        return room.tokens[queue]

    def advance(self, tokens: int) -> None:
        if self._queue is not None:
            self._tokens -= tokens
            self._room.tokens[self._queue] -= tokens

    def release(self) -> None:
        room = self._room
        self.advance(self._tokens)
        if self._offline is None:
            room.arriving -= self._bytes
        else:
            room.requests[self._offline] -= 1
            room.bytes[self._offline] -= self._bytes
        self._offline, self._queue, self._bytes = None, None, 0

    @contextmanager
    def seated(self, model: str, choices: int) -> Iterator[None]:
        """Each choice of a generation is a sequence to the engine, so they have a limit too."""
        room, key = self._room, (model, bool(self._offline))
        if room.choices[key] >= room.limits.requests:
            raise queue_is_full(*key)
        room.choices[key] += choices
        try:
            yield
        finally:
            room.choices[key] -= choices

    @staticmethod
    def _busy(offline: bool) -> Refusal:
        kind = "offline" if offline else "online"
        return Refusal(Fault.FULL, f"too many {kind} requests are in progress; try again later")
