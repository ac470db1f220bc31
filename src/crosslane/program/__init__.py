"""What a model computes, and the batches it computes on: plain data, with no I/O."""

from crosslane.program.batch import Batch, Ints, Timing
from crosslane.program.ops import (
    HEAD_MULTIPLE,
    Activation,
    Attention,
    Embed,
    Floats,
    Input,
    Linear,
    Norm,
    Op,
    Pool,
    Pooling,
    Rows,
    Value,
)
from crosslane.program.program import Builder, Program

__all__ = [
    "HEAD_MULTIPLE",
    "Activation",
    "Attention",
    "Batch",
    "Builder",
    "Embed",
    "Floats",
    "Input",
    "Ints",
    "Linear",
    "Norm",
    "Op",
    "Pool",
    "Pooling",
    "Program",
    "Rows",
    "Timing",
    "Value",
]
