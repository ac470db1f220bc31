"""Takes every record of a source through a worker and into the outputs."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from crosslane.errors import InputError
from crosslane.jobs.answering import Answer, answer
from crosslane.jobs.blocks import Blocks
from crosslane.jobs.outputs import Outputs
from crosslane.jobs.reading import Source
from crosslane.jobs.tally import Tally
from crosslane.jobs.workers import Worker

__all__ = ["Tally", "run_job"]


def run_job(
    worker: Worker, source: Source, outputs: Outputs, on_progress: Callable[[Tally], None]
) -> Tally:
    nothing = answer(worker, [], False)  # checks the task's options before saved work is touched
    tally = outputs.begin(worker.about, nothing.results)
    started = time.perf_counter()

    def write(found: Answer) -> None:
        outputs.write(found, tally)
        tally.seconds = time.perf_counter() - started
        on_progress(tally)

    run = _in_turn if worker.in_flight == 1 else _overlapped
    run(worker, source, outputs.is_rejecting, write)
    outputs.finish(tally)
    return tally


def _in_turn(
    worker: Worker, source: Source, rejecting: bool, write: Callable[[Answer], None]
) -> None:
    blocks = Blocks(source.records)
    for block in blocks:
        started = time.perf_counter()
        write(answer(worker, block, rejecting))
        blocks.took(time.perf_counter() - started)


def _overlapped(
    worker: Worker, source: Source, rejecting: bool, write: Callable[[Answer], None]
) -> None:
    """This thread reads and writes, in the order of the blocks, while others wait for answers."""
    blocks = Blocks(source.records)
    flying: deque[tuple[Future[Answer], int]] = deque()  # each with the limit it was cut at

    def write_oldest() -> None:
        future, limit = flying.popleft()
        try:
            write(found := future.result())
        except BaseException:
            flying.clear()  # nothing may be written after a gap
            raise
        blocks.took(found.seconds / worker.in_flight, limit)

    def write_finished() -> bool:
        while flying and flying[0][0].done():
            write_oldest()
        return bool(flying)

    def write_rest() -> None:
        while flying:
            write_oldest()

    source.while_waiting(write_finished)
    try:
        for block in blocks:
            if len(flying) == worker.in_flight:
                wait([flying[0][0]])
            flying.append((worker.launch(partial(answer, worker, block, rejecting)), blocks.limit))
            write_finished()
    except InputError:
        write_rest()  # what was read before it is kept, and may hold an earlier fault
        raise
    write_rest()
