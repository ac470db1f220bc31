"""One caller's sequence: what the loop makes of its logits, and how the caller hears of it.

The loop appends and the caller pops, so neither takes a lock.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Literal

import numpy as np

from crosslane.engine.generation.options import Generation, Options, TokenLogprobs
from crosslane.engine.generation.sampling import Sampler, logprobs_of, not_finite
from crosslane.engine.generation.spelling import Writer
from crosslane.program import Draw, Floats
from crosslane.scheduling.sequences import Sequence

Reason = Literal["stop", "length"] | None


class Job(Sequence, ABC):
    def __init__(
        self, ids: list[int], most: int, offline: bool, wanted: int, deadline: float
    ) -> None:
        super().__init__(ids, most, offline, wanted)
        self.deadline = deadline
        self.over = False  # it is done, has failed, or its caller has left
        self.error: Exception | None = None
        self.on_settled: Callable[[], object] | None = None

    @property
    def settled(self) -> bool:
        """Whether there is anything for its caller."""
        return self.over

    @abstractmethod
    def take(self, logits: Floats) -> None:
        """The row of its next wanted position."""

    def draw(self) -> Draw | None:
        """How a lane may pick its next token, for `take_drawn`. None if it needs the logits."""
        return None

    def take_drawn(self, token: int) -> None:
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        if not self.over:
            self.error, self.over = error, True
            self._ring()

    def _ring(self) -> None:
        if (ring := self.on_settled) is not None:
            ring()


class Completion(Job):
    """A caller that does not stream is woken once, at the end."""

    def __init__(
        self,
        ids: list[int],
        options: Options,
        max_length: int,
        tools: tuple[Sampler, Writer, frozenset[int]],
        deadline: float,
        offline: bool,
        streams: bool,
    ) -> None:
        most = min(len(ids) + (options.max_tokens or max_length), max_length)
        super().__init__(ids.copy(), most, offline, len(ids) - 1, deadline)
        self._sampler, self._writer, self._stop_ids = tools
        self._prompt_tokens, self._streams = len(ids), streams
        self._has_logprobs = options.logprobs is not None
        self._unread: deque[tuple[int, str, TokenLogprobs | None, Reason]] = deque()

    @property
    def settled(self) -> bool:
        return self.over or (self._streams and bool(self._unread))

    def take(self, logits: Floats) -> None:
        self._add(*self._sampler.pick(logits))

    def draw(self) -> Draw | None:
        return None if self._sampler.needs_logits else self._sampler.draw()

    def take_drawn(self, token: int) -> None:
        if token < 0:
            raise not_finite()
        self._add(token, None)

    def _add(self, token: int, logprobs: TokenLogprobs | None) -> None:
        self.ids.append(token)
        text = self._writer.add(token)
        reason: Reason = None
        if (ends := token in self._stop_ids) or self._writer.stopped or len(self.ids) == self.most:
            text += self._writer.flush()
            reason = "stop" if ends or self._writer.stopped else "length"
        self._unread.append((token, text, logprobs, reason))
        if reason is not None:
            self.over = True
        if self._streams or reason is not None:
            self._ring()

    def read(self) -> Generation:
        """All that has come since the last time, once it is settled. An error comes after that."""
        if self.error is not None and not (self._streams and self._unread):
            raise self.error
        made = [self._unread.popleft() for _ in range(len(self._unread))]
        tokens, texts, logprobs, reasons = zip(*made, strict=True)
        wanted = list(logprobs) if self._has_logprobs else None
        return Generation("".join(texts), list(tokens), reasons[-1], self._prompt_tokens, wanted)


class Scoring(Job):
    """Every position is wanted, so it shares no prefix but one that it has scored itself."""

    def __init__(self, ids: list[int], deadline: float, offline: bool) -> None:
        super().__init__(ids[:-1], len(ids) - 1, offline, 0, deadline)
        self._following = ids[1:]
        self._scores: list[float] = []

    def take(self, logits: Floats) -> None:
        token = self._following[len(self._scores)]
        self._scores.append(logprobs_of(logits[None], [token])[0])
        if len(self._scores) == self.most:
            self.over = True
            self._ring()

    def read(self) -> Floats:
        if self.error is not None:
            raise self.error
        return np.array(self._scores, np.float32)
