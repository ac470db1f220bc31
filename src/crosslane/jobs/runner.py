"""Takes every record of a source through a model and into a sink."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from crosslane.engine import Model, Usage
from crosslane.errors import TextError
from crosslane.jobs.blocks import Blocks
from crosslane.jobs.reading import Record, Source
from crosslane.jobs.tasks import Task
from crosslane.jobs.writing import Sink


@dataclass
class Tally:
    """A job so far."""

    texts: int = 0
    empty_texts: int = 0
    rows: int = 0  # written: more than `texts` if long ones are split
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)


def run_job(
    model: Model, task: Task, source: Source, sink: Sink, on_progress: Callable[[Tally], None]
) -> Tally:
    tally, origin = Tally(), source.origin

    def process(block: list[Record]) -> None:
        texts = [text for text, _, _ in block]
        ids = [id_ for _, id_, _ in block] if source.has_ids else None
        try:
            results = task(model, texts, tally.usage)
            sink.write(results, tally.texts, ids)
        except TextError as error:
            _, _, place = block[error.index]
            raise origin.error(place, f"the text {error.reason}") from error
        tally.texts += len(texts)
        tally.empty_texts += texts.count("")
        tally.rows += len(results.values)

    process([])  # checks the task's options, and gives an empty input's output its shape
    job_started = time.perf_counter()
    blocks = Blocks(source.records)
    for block in blocks:
        block_started = time.perf_counter()
        process(block)
        now = time.perf_counter()
        blocks.took(now - block_started)
        tally.seconds = now - job_started
        on_progress(tally)
    return tally
