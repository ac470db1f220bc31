"""What `tuning.py` needs of an op that more than one kernel can do."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch


class Candidate(Protocol):
    """A way to do an op. Its `str` is its name among the choices on disk, so it must not change.

    If it takes a workspace from PyTorch at each launch, it sets `borrows`.
    """

    def bind(self, operands: Any, /) -> Launch: ...


class Tunable(Protocol):
    """An op's tensors and settings. The last dimension of `out` is its columns.

    If its weights would not be in L2, `cold()` gives operands with copies of them, to time in turn.
    It may have a `tolerance`, in place of its type's.
    """

    @property
    def out(self) -> Tensor: ...

    @property
    def x(self) -> Tensor:
        """Its type is the one that the op computes in, unless there is a `dtype`."""

    @property
    def shape(self) -> str:
        """Operands with the same one share a choice, and are offered the same candidates."""

    def candidates(self) -> Sequence[Candidate]: ...

    def randomized(self, random: torch.Generator) -> Self:
        """With new random weights, and random numbers written over the inputs."""

    def sample(self) -> tuple[Tensor, Tensor]:
        """The two ends of `out`, and what they should be, in fp64."""


def random_weights(
    weight: Tensor, bias: Tensor, inputs: Sequence[Tensor | None], random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """New ones like these. It also fills the `inputs`."""
    weight = torch.empty_like(weight).normal_(std=weight[0].numel() ** -0.5, generator=random)
    bias = torch.empty_like(bias).normal_(generator=random)
    for each in inputs:
        if each is not None:
            each.normal_(generator=random)
    return weight, bias


def ends(tensor: Tensor, count: int) -> Tensor:
    return torch.cat([tensor[:count], tensor[-count:]]).double()
