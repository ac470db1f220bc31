"""Turning what Python and libraries would print into events, less what could quote a request."""

import logging
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Emit = Callable[..., None]  # as `Log.event`

_LOGGERS = ("crosslane", "uvicorn", "uvicorn.error", "asyncio", "huggingface_hub")
_FIRST_REPR = re.compile(r"""[\n(<\[{'"]""")
_MAX_FRAMES, _MAX_CAUSES = 40, 4


def described(error: BaseException, causes: int = _MAX_CAUSES) -> dict[str, object]:
    """Its type and frames. Its message is left out, since that may hold a user's text."""
    kind = type(error)
    frames = list(traceback.walk_tb(error.__traceback__))[-_MAX_FRAMES:]
    fields: dict[str, object] = {
        "error": f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."),
        "frames": [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames],
    }
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    if isinstance(error, BaseExceptionGroup):
        cause = error.exceptions[0]
    if cause is not None and causes:
        fields["cause"] = described(cause, causes - 1)
    return fields


class _Handler(logging.Handler):
    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:  # `logging` would print the arguments
            message = str(record.msg)
        if record.name == "asyncio":  # it goes on to show tasks' results and callbacks' arguments
            message = _FIRST_REPR.split(message, maxsplit=1)[0]
        error = record.exc_info[1] if record.exc_info else None
        self.say(record.levelname.lower(), record.name, message.strip(), error)

    def say(self, level: str, logger: str, message: str, error: BaseException | None) -> None:
        fields = {} if error is None else described(error)
        self._emit("message", level, logger=logger, message=message, **fields)


@contextmanager
def capturing(emit: Emit) -> Iterator[None]:
    handler = _Handler(emit)

    def on_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
        handler.say("warning", "warnings", f"{category.__name__}: {message}", None)

    def on_uncaught(report: Any) -> None:
        if not isinstance(report.exc_value, SystemExit):
            handler.say("error", "python", "an exception was not caught", report.exc_value)

    with ExitStack() as stack:

        def replace(owner: object, **values: object) -> None:
            for name, value in values.items():
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        replace(logging.getLogger(), handlers=[handler])
        for name in _LOGGERS:
            replace(logging.getLogger(name), handlers=[], propagate=True)
        replace(logging.getLogger("uvicorn.access"), disabled=True)  # its lines have URLs
        replace(warnings, showwarning=on_warning)
        replace(threading, excepthook=on_uncaught)
        replace(sys, unraisablehook=on_uncaught)
        yield
