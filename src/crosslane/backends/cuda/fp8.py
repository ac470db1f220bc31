"""Which multiplies of a Program run in fp8, and the scale of what they read. It needs no PyTorch.

Nothing is calibrated, and no kernel looks for a maximum. A normalized row of width n has a length
of at most sqrt(n). That bounds each column of a Norm, of a Linear that reads one, and of Attention,
which takes means of such columns. The bound is given fp8's largest number, so no input overflows.
Trained models come within 2% of it. Their median value is up to 7,000 times smaller, which a
floating type can afford: e4m3 keeps all its precision down to 1/28,672 of its largest number.

So a value's scale is a constant, and the op that writes the value also rounds it.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from crosslane.program import (
    Activation,
    Attention,
    Floats,
    Linear,
    Norm,
    Op,
    Pool,
    Program,
    Rows,
    Stored,
    Value,
)
from crosslane.program.cuts import cut_points

LARGEST = 448.0
# A smaller multiply is bound by memory as much as by the Tensor Cores, so fp8 would cost it as much
# accuracy for less speed. With those too, all-MiniLM-L6-v2 would miss its mean cosine of 0.997.
LEAST_WEIGHTS = 2**19
_MULTIPLE = 16  # of a row's numbers, for bulk copies and cuBLAS
_NEVER_LARGER = frozenset(Activation) - {Activation.SIGMOID, Activation.MISH_SLOPE}


@dataclass(frozen=True)
class Scales:
    """What 1 in fp8 stands for."""

    weights: dict[Value, float] = field(default_factory=dict)  # by the Linear's result
    values: dict[Value, float] = field(default_factory=dict)
    also_wide: frozenset[Value] = frozenset()  # the values that are stored in 16 bits too


def scales_of(program: Program) -> Scales:
    if not (bounds := _bounds(program)):
        return Scales()
    readers = defaultdict(list)
    for op in program.ops:
        for value in op.inputs:
            readers[value].append(op)
    # These may go to another device, or come from one.
    handed_over = {program.ops[at - 1].out for at in cut_points(program)}

    weights: dict[Value, float] = {}
    values, also_wide = {}, set()
    for op in program.ops:
        narrow = [each for each in readers[op.out] if _can_multiply(each, op.out)]
        others = [each for each in readers[op.out] if each not in narrow]
        if not narrow or op.out not in bounds:
            continue
        if isinstance(op, Linear) and op.out not in weights:
            continue
        if others or op.out in handed_over:
            if not (isinstance(op, Norm) and all(_only_adds(each, op.out) for each in others)):
                continue
            also_wide.add(op.out)
        values[op.out] = _scale(bounds[op.out])
        for each in narrow:
            assert isinstance(each, Linear)
            weights[each.out] = _scale(np.asarray(each.weight))
    return Scales(weights, values, frozenset(also_wide))


def _bounds(program: Program) -> dict[Value, Floats]:
    """The largest magnitude of each column, whatever the input, for the values that have one."""
    norms: dict[Value, Norm] = {}
    bounds: dict[Value, Floats] = {}
    for op in () if program.paged else program.ops:
        match op:
            case Norm() if op.out.rows is Rows.TOKENS:
                norms[op.out] = op
                bounds[op.out] = op.out.width**0.5 * np.abs(op.weight) + np.abs(op.bias)
            case Linear(gate=None, residual=None, weight=np.ndarray() as weight) if (
                op.x in norms and op.activation in _NEVER_LARGER
            ):
                norm = norms[op.x]
                lengths = np.linalg.norm(weight * norm.weight, axis=1)
                constant = np.einsum("ij,j->i", weight, norm.bias) + op.bias
                bounds[op.out] = op.x.width**0.5 * lengths + np.abs(constant)
            case Attention() if op.qkv in bounds and op.kv_heads == op.heads:
                bounds[op.out] = bounds[op.qkv][-op.out.width :]
    return bounds


def _can_multiply(op: Op, x: Value) -> bool:
    return (
        isinstance(op, Linear)
        and op.gate is None
        and op.residual is not x
        and op.x is x
        and not isinstance(op.weight, Stored)
        and op.weight.size >= LEAST_WEIGHTS
        and x.width % _MULTIPLE == op.out.width % _MULTIPLE == 0
    )


def _only_adds(op: Op, value: Value) -> bool:
    """Such an op reads a value's most precise form."""
    return isinstance(op, Norm | Pool) or (isinstance(op, Linear) and op.x is not value)


def _scale(numbers: Floats) -> float:
    return float(max(numbers.max(), -numbers.min())) / LARGEST or 1.0
