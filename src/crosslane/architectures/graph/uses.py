"""A node, with what is known of its inputs."""

from dataclasses import dataclass
from typing import Any

from crosslane.architectures.graph.tensors import (
    MIXES,
    Data,
    Given,
    Tensor,
    UnsupportedError,
    Writer,
)
from crosslane.checkpoints.graph import Array, Node

BY_BATCH = "its result depends on the size of the batch"


@dataclass(frozen=True)
class Varying:
    """A constant but for the size of the batch, such as a shape: its value at each size tried."""

    arrays: list[Array]


Known = Data | Varying | Array


def at_trial(known: Varying | Array, trial: int) -> Array:
    return known.arrays[trial] if isinstance(known, Varying) else known


def at_batch(x: Data, batch: int) -> tuple[int, ...]:
    return (batch * x.shape[0], *x.shape[1:])


@dataclass(frozen=True)
class Use:
    writer: Writer
    node: Node
    inputs: list[Known | None]
    opset: int
    batches: tuple[int, ...]  # the sizes that are tried
    wanted: int | None  # the axis of its result that a later node takes for the channels

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def is_data(self, index: int) -> bool:
        return index < len(self.inputs) and isinstance(self.inputs[index], Given | Tensor)

    def data(self, index: int = 0) -> Data:
        if not isinstance(x := self.inputs[index], Given | Tensor):
            raise UnsupportedError(f"its input {index} must come from the graph's inputs")
        return x

    def settled(self, index: int = 0, axis: int = 1) -> Tensor:
        x = self.data(index)
        return self.writer.settled(x, (self.wanted or axis) % len(x.shape))

    def optional(self, index: int) -> Array | None:
        known = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(known, Given | Tensor):
            raise UnsupportedError(f"its input {index} must be a constant")
        if isinstance(known, Varying):
            raise UnsupportedError(BY_BATCH)
        return known

    def constant(self, index: int) -> Array:
        if (array := self.optional(index)) is None:
            raise ValueError(f"it has no input {index}")
        return array

    def setting(self, attribute: str, index: int, default: Any = None) -> Any:
        """One that was an attribute in older opsets, and is an input in newer ones."""
        array = self.optional(index)
        return self.get(attribute, default) if array is None else array.tolist()

    def axis(self, axis: int) -> int:
        """Of its first input, from 1."""
        if (axis := within(axis, len(self.data().shape))) == 0:
            raise UnsupportedError(MIXES)
        return axis


def within(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank
