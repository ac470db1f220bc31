"""What a job shows on standard error: messages, a progress bar and a summary."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crosslane.engine import Model
    from crosslane.jobs.reading import Source
    from crosslane.jobs.runner import Tally


def say(message: str) -> None:
    """One line. It may quote a file or a name, so nothing in it may command the terminal."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
    if sys.stderr is not None:
        with suppress(OSError):
            print(line, file=sys.stderr)


@contextmanager
def progress_bar(source: Source, *, shares_stdout: bool) -> Iterator[Callable[[Tally], None]]:
    """Only on a terminal, and not on one where results are being printed."""
    if not os.isatty(2) or (shares_stdout and os.isatty(1)):
        yield lambda tally: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        job = bar.add_task("", total=None if source.fraction_read() is None else 1)

        def show(tally: Tally) -> None:
            description = f"{_count(tally.texts, 'text')}, {_rate(tally)}"
            bar.update(job, completed=source.fraction_read(), description=description)

        yield show


def summary(verb: str, tally: Tally, source: Source, model: Model) -> Iterator[str]:
    origin = source.origin
    yield from origin.decisions
    if origin.blanks:
        yield (
            f"Skipped {_count(origin.blanks, 'blank line')}, starting at line "
            f"{origin.first_blank}; blank lines have no row in the output."
        )
    if tally.empty_texts:
        yield f"Kept a row for {_count(tally.empty_texts, 'empty text')}."
    chunks = f" as {tally.rows:,} chunks" if tally.rows != tally.texts else ""
    limit = f" to {model.max_length:,} tokens" if tally.usage.truncated else ""
    yield (
        f"{verb} {_count(tally.texts, 'text')}{chunks} on {model.device} in {model.precision} "
        f"({tally.seconds:.2f} s, {_rate(tally)}); {tally.usage.truncated:,} truncated{limit}."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _rate(tally: Tally) -> str:
    rate = tally.texts / tally.seconds if tally.seconds else 0
    return f"{rate:,.{1 if 0 < rate < 10 else 0}f} texts/s"
