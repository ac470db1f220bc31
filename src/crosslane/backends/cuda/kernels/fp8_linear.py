"""Linear in fp8: the kernels of linear.py, twice as deep for the same bytes, or cuBLAS."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.kernels import gluon, linear
from crosslane.backends.cuda.kernels.activation import ACTIVATIONS
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.kernels.linear import Tiles
from crosslane.backends.cuda.kernels.operands import Candidate, ends
from crosslane.program import Activation

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Operands(linear.Operands):
    """`x` and `weight` are fp8, and `out` may be."""

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        assert self.before is not None
        assert self.after is not None
        return self.before, self.after

    @property
    def tolerance(self) -> float:
        """Rounding to fp8 is off by 2.7%, and the Tensor Cores keep only 14 bits of a sum."""
        return 3.5e-2 if self.out.dtype == FP8 else 1.5e-2

    @property
    def adds_first(self) -> bool:
        """The sum is not yet to scale."""
        return False

    def candidates(self) -> list[Candidate]:
        is_bare = self.activation is Activation.NONE and self.residual is None
        found: list[Candidate] = [Cublas()] if is_bare and self.out.dtype == self.bias.dtype else []
        if len(self.x) <= 64:
            return [*found, Tiles(16, 32, 256, 4, 4), Tiles(64, 16, 256, 4, 4)]
        if len(self.x) <= 1024:
            return [*found, Tiles(64, 32, 128, 4, 4), Tiles(64, 64, 128, 4, 4)]
        if not capabilities.of(self.x.device).bulk_copies:
            return [*found, Tiles(128, 128, 64, 4, 4)]
        if self.residual is not None:  # which needs as many registers as the sums
            return [Tiles(128, 128, 128, 8, 3, tma=True), Tiles(64, 128, 128, 4, 3, tma=True)]
        if capabilities.of(self.x.device).warp_groups and self.out.dtype != torch.float32:
            return [*found, *gluon.teams(self)]
        return [*found, Tiles(128, 128, 128, 4, 3, tma=True)]

    def randomized(self, random: torch.Generator) -> Self:
        def normal(like: Tensor) -> Tensor:
            return torch.empty_like(like, dtype=torch.float16).normal_(generator=random)

        for each in (self.x, self.residual):
            if each is not None:
                each.copy_(normal(each))
        before, after = (
            self.bias.new_full((), factor, dtype=torch.float32)
            for factor in (self.x.shape[1] ** -0.5, 16 if self.out.dtype == FP8 else 1)
        )
        weight, bias = normal(self.weight).to(FP8), normal(self.bias)
        return replace(self, weight=weight, bias=bias, before=before, after=after)

    def sample(self) -> tuple[Tensor, Tensor]:
        before, after = self.factors
        y = ends(self.x, 64) @ self.weight.double().T * before + self.bias.double()
        added = 0 if self.residual is None else ends(self.residual, 64)
        return ends(self.out, 64), ACTIVATIONS[self.activation](y) * after + added


@dataclass(frozen=True)
class Cublas:
    borrows = True

    def bind(self, o: Operands) -> Launch:
        return partial(
            torch._scaled_mm, o.x, o.weight.T, *o.factors, o.bias,
            out_dtype=o.out.dtype, use_fast_accum=True, out=o.out,
        )  # fmt: skip
