"""What a model computes, and the batches it computes on: plain data, with no I/O."""

from crosslane.program.batch import Batch, Ints, Timing
from crosslane.program.ops import (
    HEAD_MULTIPLE,
    Activation,
    Attention,
    Embed,
    Input,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Pooling,
    Rope,
    Rows,
    Value,
)
from crosslane.program.program import Builder, Program
from crosslane.program.step import PAGE_TOKENS, Step, Stretch
from crosslane.program.stored import Floats, Format, Slab, Stored, Weight, floats

__all__ = [
    "HEAD_MULTIPLE",
    "PAGE_TOKENS",
    "Activation",
    "Attention",
    "Batch",
    "Builder",
    "Embed",
    "Floats",
    "Format",
    "Input",
    "Ints",
    "Linear",
    "Lookup",
    "Norm",
    "Op",
    "Pick",
    "Pool",
    "Pooling",
    "Program",
    "Rope",
    "Rows",
    "Slab",
    "Step",
    "Stored",
    "Stretch",
    "Timing",
    "Value",
    "Weight",
    "floats",
]
