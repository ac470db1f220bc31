"""Takes every record of a source through a worker and into the outputs."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from threading import Thread

from crosslane.jobs.answering import Answer, answer
from crosslane.jobs.blocks import Blocks
from crosslane.jobs.outputs import Outputs
from crosslane.jobs.reading import Record, Source
from crosslane.jobs.tally import Tally
from crosslane.jobs.workers import Worker

__all__ = ["Tally", "run_job"]


def run_job(
    worker: Worker, source: Source, outputs: Outputs, on_progress: Callable[[Tally], None]
) -> Tally:
    nothing = answer(worker, [], False)  # checks the task's options before saved work is touched
    tally = outputs.begin(worker.about, nothing.results)
    started = time.perf_counter()
    for found in _answers(worker, Blocks(source.records), outputs.is_rejecting):
        outputs.write(found, tally)
        tally.seconds = time.perf_counter() - started
        on_progress(tally)
    outputs.finish(tally)
    return tally


def _answers(worker: Worker, blocks: Blocks, rejecting: bool) -> Iterator[Answer]:
    """In the order of the blocks, however many are in flight."""
    if worker.in_flight == 1:
        for block in blocks:
            started = time.perf_counter()
            yield answer(worker, block, rejecting)
            blocks.took(time.perf_counter() - started)
        return
    flying: deque[tuple[Future[Answer], int]] = deque()
    for block in blocks:
        flying.append((_launch(worker, block, rejecting), blocks.limit))
        if len(flying) == worker.in_flight:
            oldest, limit = flying.popleft()
            yield (found := oldest.result())
            blocks.took(found.seconds / worker.in_flight, limit)
    for future, _ in flying:
        yield future.result()


def _launch(worker: Worker, block: list[Record], rejecting: bool) -> Future[Answer]:
    """Not in a pool, whose threads would keep a stopped job waiting for the server."""
    future: Future[Answer] = Future()

    def work() -> None:
        try:
            future.set_result(answer(worker, block, rejecting))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=work, name="crosslane-request", daemon=True).start()
    return future
