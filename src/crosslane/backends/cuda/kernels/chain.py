"""A chain: a Linear, or the two of an MLP, and the Norm that adds a residual to their result.

A narrow model spends as long moving these rows as multiplying them. Fused, only the Norm's result
reaches memory. That must beat a launch for each op, with the kernel that each would choose alone.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from crosslane.backends.cuda.kernels import linear
from crosslane.backends.cuda.kernels.activation import ACTIVATIONS
from crosslane.backends.cuda.kernels.fp8_linear import FP8
from crosslane.backends.cuda.kernels.launch import Launch, in_turn
from crosslane.backends.cuda.kernels.norm import norm
from crosslane.backends.cuda.kernels.operands import Candidate, ends


@dataclass(frozen=True)
class Operands:
    """`out` and `residual` are fp16. So is all of an MLP, whose `x` is the residual."""

    linears: tuple[linear.Operands, ...]
    chosen: tuple[Candidate, ...]  # for each of them alone
    out: Tensor
    residual: Tensor
    gain: Tensor
    shift: Tensor
    epsilon: float
    narrow: Tensor | None = None  # `out` times `factor`, in fp8
    factor: float | None = None

    @property
    def x(self) -> Tensor:
        return self.linears[0].x

    @property
    def shape(self) -> str:
        """With the very count of rows, since a few more can cost the fused kernels a whole wave."""
        shapes = ", ".join(each.shape for each in self.linears)
        return f"{shapes}, norm of {len(self.out)}{'' if self.narrow is None else ' to fp8'}"

    @property
    def tolerance(self) -> float:
        return 2e-3 if self.x.dtype != FP8 and self.narrow is None else 3.5e-2

    def candidates(self) -> list[Candidate]:
        return [Apart(), Fused()]

    def randomized(self, random: torch.Generator) -> Self:
        linears = tuple(each.randomized(random) for each in self.linears)
        self.residual.normal_(generator=random)
        gain, shift = (torch.empty_like(self.gain).normal_(generator=random) for _ in range(2))
        factor = None if self.narrow is None else 16.0
        return replace(self, linears=linears, gain=gain, shift=shift, factor=factor)

    def sample(self) -> tuple[Tensor, Tensor]:
        y = ends(self.x, 64)
        for o in self.linears:
            before = 1 if o.before is None else o.before
            y = ACTIVATIONS[o.activation](y @ o.weight.double().T * before + o.bias)
        affine = self.gain.double(), self.shift.double(), self.epsilon
        want = functional.layer_norm(y + ends(self.residual, 64), self.gain.shape, *affine)
        if self.narrow is None or self.factor is None:
            return ends(self.out, 64), want
        got = ends(self.out, 64), ends(self.narrow, 64) / self.factor
        return torch.cat(got), torch.cat([want, want])


@dataclass(frozen=True)
class Apart:
    def bind(self, o: Operands) -> Launch:
        first, copy = (o.out, None) if o.narrow is None else (o.narrow, o.out)
        how = o.gain, o.shift, o.epsilon, True, o.factor
        last = norm(first, copy, o.linears[-1].out, o.residual, *how)
        alone = (way.bind(each) for way, each in zip(o.chosen, o.linears, strict=True))
        return in_turn(*alone, last)


@dataclass(frozen=True)
class Fused:
    def bind(self, o: Operands) -> Launch:
        from crosslane.backends.cuda.kernels import whole_rows  # see gluon.py

        return (whole_rows.mlp_and_norm if len(o.linears) == 2 else whole_rows.linear_and_norm)(o)
