"""Suites that measure the engine itself, with the CPU and a GPU as one pipeline.

`series` runs in the main process. It gives each model a worker that holds a `Rig`, and each suite
is a module whose `measure` takes that Rig and returns an Outcome.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.results import Figure


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, Figure]
    table: Sequence[tuple[str, ...]] = ()  # its first row is the header
