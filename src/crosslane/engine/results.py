"""What a call gives back, beside plain arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Floats


@dataclass
class Usage:
    """Running totals. A call that is given one adds to it, unless the call fails."""

    tokens: int = 0  # that the model ran, special tokens and prompts included
    truncated: int = 0  # texts, or query and document pairs, that were cut


@dataclass(frozen=True, eq=False)
class Chunks:
    """Row i of `vectors` is the embedding of `texts[index[i]][start[i]:end[i]]`."""

    vectors: Floats
    index: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
