"""What a model made of a block of records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Floats

Integers = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Results:
    """One entry per output row."""

    name: str  # of `values`: embedding, score or probabilities
    values: Floats  # [rows] or [rows, width]
    index: Integers  # which record of the block each row comes from
    spans: Mapping[str, Integers] = field(default_factory=dict)  # start and end, of chunks
    labels: Sequence[str] = ()  # of the columns of `values`, if they are probabilities
    files: Sequence[str] | None = None  # of each record of the block, if the input is a folder

    def best_labels(self) -> list[str]:
        return [self.labels[column] for column in self.values.argmax(axis=1).tolist()]

    def without(self, record: int) -> "Results":
        kept = self.index != record
        spans = {name: offsets[kept] for name, offsets in self.spans.items()}
        return replace(self, values=self.values[kept], index=self.index[kept], spans=spans)

    def with_gaps_filled(self, records: int) -> "Results":
        """A row of NaN for each record that has none."""
        values = np.full((records, *self.values.shape[1:]), np.nan, np.float32)
        values[self.index] = self.values
        return replace(self, values=values, index=np.arange(records))
