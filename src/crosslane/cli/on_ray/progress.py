"""Adds receipts up, for the progress bar and the summary."""

import math
import os
import time
from collections.abc import Iterator
from typing import Self

from crosslane.cli.on_ray.worker import Receipt
from crosslane.cli.terminal import job_bar
from crosslane.cli.wording import count, listed


class Progress:
    def __init__(self, texts: int, engines: int) -> None:
        self._engines = engines
        self._receipts: list[Receipt] = []
        self._texts = 0
        self._start, self._seconds = math.inf, 0.0
        self._bar = job_bar()
        self._job = self._bar.add_task("waiting for the engines", total=texts)

    def __enter__(self) -> Self:
        if os.isatty(2):
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if os.isatty(2):
            self._bar.stop()

    def add(self, receipt: Receipt) -> None:
        # From when the first piece began. Nodes' clocks differ, so that is worked out on ours.
        now = time.perf_counter()
        self._start = min(self._start, now - receipt.seconds)
        self._seconds = now - self._start
        self._receipts.append(receipt)
        self._texts += receipt.texts
        description = f"{count(self._texts, 'text')}, {self._rate()}"
        self._bar.update(self._job, completed=self._texts, description=description)

    def summary(self) -> Iterator[str]:
        receipts = self._receipts
        yield from dict.fromkeys(note for each in receipts for note in each.notes)
        if empty := sum(each.empty_texts for each in receipts):
            yield f"Kept a row for {count(empty, 'empty text')}."
        rows = sum(each.rows for each in receipts)
        truncated = sum(each.usage.truncated for each in receipts)
        devices = listed(sorted({device for each in receipts for device in each.devices}))
        names = len({each.engine for each in receipts})  # one that restarts takes a new name
        engines = count(min(names, self._engines), "engine")
        chunks = f" as {rows:,} chunks" if rows != self._texts else ""
        limit = f" to {receipts[0].max_length:,} tokens" if truncated else ""
        yield (
            f"Embedded {count(self._texts, 'text')}{chunks} with {engines} on {devices} "
            f"({self._seconds:.2f} s, {self._rate()}); {truncated:,} truncated{limit}."
        )

    def _rate(self) -> str:
        rate = self._texts / self._seconds if self._seconds else 0
        return f"{rate:,.{1 if 0 < rate < 10 else 0}f} texts/s"
