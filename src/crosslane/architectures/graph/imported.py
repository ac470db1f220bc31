"""What importing a graph gives: plain data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Program

Places = NDArray[np.int32]


@dataclass(frozen=True)
class Source:
    """A stretch of an item: the numbers of one sample of an input, or `those[order]`."""

    name: str
    order: Places | None


@dataclass(frozen=True)
class Fused:
    op: str
    shape: tuple[int, int, int]  # of its result: height, width, channels
    nodes: list[str]


@dataclass(frozen=True)
class Account:
    """What became of each node."""

    ops: list[Fused]
    folded: list[str]  # into constants
    views: list[str]  # that only rename or rearrange, and cost nothing
    dropped: list[str]  # that no output needs


@dataclass(frozen=True)
class Imported:
    program: Program
    inputs: dict[str, tuple[int, ...]]  # the shape of one sample
    sources: list[Source]  # an item is each in turn
    outputs: dict[str, Places]  # for a batch of one, where each number is in the result's row
    account: Account
