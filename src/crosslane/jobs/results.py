"""What a model made of a block of records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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

    def best_labels(self) -> list[str]:
        return [self.labels[column] for column in self.values.argmax(axis=1).tolist()]
