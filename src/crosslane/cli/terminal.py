"""What a command shows on standard error: messages, a progress bar and a summary."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from crosslane.cli.wording import count, listed, printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from crosslane.jobs.outputs import Targets
    from crosslane.jobs.reading import Source
    from crosslane.jobs.tally import Tally
    from crosslane.jobs.workers import Worker


def say(message: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):
            print(printable(message), file=sys.stderr)


def say_on_a_terminal(message: str) -> None:
    if os.isatty(2):
        say(message)


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def _say_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"warning: {message}")


@contextmanager
def saying_warnings() -> Iterator[None]:
    """Python's own form of a warning has a path and a line of source, which help no user."""
    log, handler = logging.getLogger("crosslane"), _Saying(logging.WARNING)
    log.addHandler(handler)
    before, warnings.showwarning = warnings.showwarning, _say_warning
    try:
        yield
    finally:
        warnings.showwarning = before
        log.removeHandler(handler)


def job_bar() -> Progress:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def progress_bar(source: Source, *, shares_stdout: bool) -> Iterator[Callable[[Tally], None]]:
    """Only on a terminal, and not on one where results are being printed."""
    if not os.isatty(2) or (shares_stdout and os.isatty(1)):
        yield lambda tally: None
        return

    with job_bar() as bar:
        job = bar.add_task("", total=None if source.fraction_read() is None else 1)

        def show(tally: Tally) -> None:
            description = f"{count(tally.texts, source.noun)}, {_rate(tally, source.noun)}"
            bar.update(job, completed=source.fraction_read(), description=description)

        yield show


@contextmanager
def counting_off(steps: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Only on a terminal. It is drawn only between steps, so as not to disturb their timing."""
    if not os.isatty(2):
        yield lambda: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        left = iter(steps)
        job = bar.add_task(next(left), total=len(steps))
        yield lambda: bar.update(job, advance=1, description=next(left, ""), refresh=True)


def summary(
    verb: str, tally: Tally, source: Source, worker: Worker, targets: Targets
) -> Iterator[str]:
    origin, noun = source.origin, source.noun
    if source.parts and noun == "text":
        yield f"Read {count(len(source.parts), 'file')} in {origin.name}."
    yield from origin.decisions
    if origin.blanks:
        file = origin.first_blank_in and f" of {origin.first_blank_in}"
        yield (
            f"Skipped {count(origin.blanks, 'blank line')}, starting at line "
            f"{origin.first_blank}{file}; blank lines have no row in the output."
        )
    if tally.resumed:
        yield f"Resumed after {count(tally.resumed, noun)}; the time and rate are of the rest."
    if tally.rejected:
        fate = "NaN" if targets.is_array else "nothing"
        rows = count(tally.rejected, "row" if noun == "text" else noun)
        yield f"Rejected {rows}, for which the output has {fate}; see {targets.rejects}."
    if tally.empty_texts:
        yield f"Kept a row for {count(tally.empty_texts, 'empty text')}."
    for device, problem in worker.failures().items():
        yield f"The {device} lane failed, and its work was done elsewhere: {problem}"
    devices = listed([f"{place} in {precision}" for place, precision in worker.places().items()])
    texts = tally.texts - tally.rejected
    chunks = f" as {tally.rows:,} chunks" if tally.rows != texts else ""
    limit = f" to {worker.about.max_length:,} tokens" if tally.usage.truncated else ""
    cut = f"; {tally.usage.truncated:,} truncated{limit}" if noun == "text" else ""
    yield (
        f"{verb} {count(texts, noun)}{chunks} on {devices} "
        f"({tally.seconds:.2f} s, {_rate(tally, noun)}){cut}."
    )


def _rate(tally: Tally, noun: str) -> str:
    rate = (tally.texts - tally.resumed) / tally.seconds if tally.seconds else 0
    return f"{rate:,.{1 if 0 < rate < 10 else 0}f} {noun}s/s"
