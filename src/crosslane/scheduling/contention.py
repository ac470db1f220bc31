"""Noticing that another process is using a GPU, and that it has stopped.

The driver gives processes the GPU in turns of about 2 ms. So a batch that shares it starts late,
by however much is left of the other's turn.
"""

from collections import deque

_WINDOW = 8
NOISE = 0.0002  # seconds. A shorter hold-up is the host's jitter.


class Contention:
    def __init__(self) -> None:
        self._recent = deque([0.0] * _WINDOW, _WINDOW)
        # What the next batch should expect. It is the second longest of the recent hold-ups: near
        # the tail, which is what a query cares about, but not moved by one stray.
        self.delay = 0.0

    @property
    def easing(self) -> bool:
        """The last batch was not held up, though earlier ones were."""
        return self.delay > 0 and not self._recent[-1]

    def observe(self, held_up: float) -> None:
        self._recent.append(held_up if held_up > NOISE else 0.0)
        if self.delay or held_up > NOISE:
            self.delay = sorted(self._recent)[-2]
