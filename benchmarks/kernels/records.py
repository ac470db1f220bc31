"""What passes between the worker, the report and the plot."""

from typing import NamedTuple

OURS = "crosslane"
COPY, MULTIPLY = "copy bandwidth", "peak multiply rate"
TWO_KERNELS = "two kernels"  # ends the name of each rival that the fused kernel must beat
LEAST_SHARE, LEAST_FUSION = 0.8, 1.7


class Work(NamedTuple):
    name: str
    shape: str
    contestants: tuple[str, ...]
    bytes: int  # each operand read once, and the result written once
    flops: int  # of multiplies; 0 for work that is bound by memory


class Roofline(NamedTuple):
    bandwidth: float
    rate: float

    def least_seconds(self, work: Work) -> float:
        return max(work.bytes / self.bandwidth, work.flops / self.rate)
