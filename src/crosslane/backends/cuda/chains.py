"""Which ops of a Program may run as one launch: the chains of `kernels/chain.py`."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeGuard

import torch

from crosslane.backends.cuda.kernels.fp8_linear import FP8
from crosslane.backends.cuda.kernels.gluon import HIDDEN_STEP, WIDTHS
from crosslane.program import Activation, Linear, Norm, Op, Program, Rows, Value

LEAST_ROWS = 12288  # With fewer, programs of 128 rows leave too many of the SMs idle.


def chains_of(
    program: Program,
    types: Callable[[Value], list[torch.dtype]],
    is_tuned: Callable[[Linear], bool],
) -> Iterator[tuple[list[Linear], Norm]]:
    """`types` are those of a value's forms, as in `Layout`."""
    reads = Counter(value for op in program.ops for value in op.inputs)

    def gives(op: Op, value: Value) -> TypeGuard[Linear]:
        """Whether it is a Linear that the fused kernels can do, and only the next op reads."""
        return (
            isinstance(op, Linear)
            and op.out is value
            and reads[value] == 1
            and op.residual is None
            and is_tuned(op)
            and types(op.x)[0] in (torch.float16, FP8)
            and op.x.width % 16 == 0
        )

    for up, last, norm in zip(program.ops, program.ops[1:], program.ops[2:], strict=False):
        if not (
            isinstance(norm, Norm)
            and norm.centred
            and norm.residual is not None
            and norm.out.rows is Rows.TOKENS
            and norm.out.width in WIDTHS
            and {types(v)[-1] for v in (norm.out, norm.x, norm.residual)} == {torch.float16}
            and gives(last, norm.x)
            and last.activation is Activation.NONE
        ):
            continue
        if (
            gives(up, last.x)
            and up.x is norm.residual
            and up.out.width % HIDDEN_STEP == 0
            and types(up.x) == types(up.out) == [torch.float16]
        ):
            yield [up, last], norm
        else:
            yield [last], norm
