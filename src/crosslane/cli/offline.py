"""`crosslane offline`: becoming another program, as a guest."""

import errno
import os
import signal
import sys
from typing import NoReturn

from crosslane.cli.terminal import say
from crosslane.engine.arguments import fraction
from crosslane.preemption.amd.guest_setup import amd_variables
from crosslane.preemption.guest_setup import environment_for

# An exec resets handlers, but a signal that is ignored stays so.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as in a shell


def run(command: list[str], reserve: float | None = None) -> NoReturn:
    program = command[0]
    if not program:
        _refuse("''", FileNotFoundError())
    if reserve is not None:
        fraction("--reserve", reserve, 0.01, 0.5)
    environment = environment_for(program) | amd_variables(reserve)
    before = {number: signal.signal(number, signal.SIG_DFL) for number in _IGNORED_BY_PYTHON}
    try:
        os.execvpe(program, command, environment)
    except OSError as error:
        for number, handler in before.items():
            signal.signal(number, handler)
        _refuse(program, error)


def _refuse(program: str, error: OSError) -> NoReturn:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        say(f"error: cannot run {program}: no such program; check its name, and PATH")
        sys.exit(_NOT_FOUND)
    is_script = error.errno in (errno.EACCES, errno.ENOEXEC)
    advice = "; if it is a script, put its interpreter first, as in: python train.py"
    say(f"error: cannot run {program}: {error.strerror}{advice if is_script else ''}")
    sys.exit(_NOT_RUNNABLE)
