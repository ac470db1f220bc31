"""The `crosslane` command: how it starts, and every way in which it ends."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from crosslane.cli.terminal import say, saying_warnings
from crosslane.errors import CrosslaneError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with _unwinding_on_signals(), saying_warnings():
            from crosslane.cli.commands import app  # slow enough for a Ctrl-C to land in it

            app(arguments, prog_name="crosslane")
    except CrosslaneError as error:
        say(f"error: {error}")
        sys.exit(1)
    except MemoryError:
        say("error: out of memory; close other programs, or use a smaller model")
        sys.exit(1)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Stop by an exception, so that a half-written output is removed on the way out."""

    def stop(number: int, frame: FrameType | None) -> None:
        sys.exit(128 + number)

    before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in before.items():
        if handler is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
