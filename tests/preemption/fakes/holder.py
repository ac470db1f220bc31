"""A server that keeps a gate up for longer than a lease lasts, by holds that overlap."""

import sys
import threading
import time
from collections import deque

from crosslane.preemption._gate import Gate

gate = Gate(sys.argv[1])
gate.serve()
_tickets, _lock = deque(), threading.Lock()
_renewed = _longest_gap = 0.0


def hold():
    global _renewed, _longest_gap
    with _lock:
        _renewed, _longest_gap = time.monotonic(), 0.0
        _tickets.extend(gate.page.raise_(_renewed) for _ in range(2))


def release():
    """Returns whether the gate stayed up. On a busy machine, a renewal can come too late."""
    with _lock:
        gap = max(_longest_gap, time.monotonic() - _renewed)
        while _tickets:
            gate.page.lower(_tickets.pop(), time.monotonic(), 0)
        return gap < 0.09


def _renew():
    global _renewed, _longest_gap
    while True:
        time.sleep(0.01)
        with _lock:
            if _tickets:
                now = time.monotonic()
                _tickets.append(gate.page.raise_(now))
                gate.page.lower(_tickets.popleft(), now, 0)
                _renewed, _longest_gap = now, max(_longest_gap, time.monotonic() - _renewed)


threading.Thread(target=_renew, daemon=True).start()
