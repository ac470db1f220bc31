"""From a Program's ops to steps."""

from enum import Enum, auto

import numpy as np

from crosslane.backends.sycl import decoders, items, matrices
from crosslane.backends.sycl.memory import Block
from crosslane.backends.sycl.steps import Given, Steps
from crosslane.program import (
    Attention,
    Embed,
    Format,
    Input,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Rope,
    Rows,
    Slab,
    Stored,
)

NO_LIMIT = 1 << 30


class Winner(Enum):
    """Who does a large multiply. If it is unknown, the two race."""

    UNKNOWN = auto()
    OURS = auto()
    VENDOR = auto()


WINNER = Winner.UNKNOWN  # tests set it, to check both


def lower(steps: Steps) -> None:
    for op in steps.program.ops:
        _add(steps, op)


def _add(steps: Steps, op: Op) -> None:
    match op:
        case Input():
            pass  # the rows are copied to its place
        case Embed():
            steps.add("embed", op.out, words=op.words, types=op.types, positions=op.positions)
        case Norm():
            affine: dict[str, Given] = {"weight": op.weight, "bias": op.bias, "epsilon": op.epsilon}
            steps.add("norm", op.out, x=op.x, residual=op.residual, centred=op.centred, **affine)
        case Linear():
            _add_linear(steps, op)
        case Attention() if not steps.program.paged:
            steps.add(
                "attention",
                op.out,
                qkv=op.qkv,
                heads=op.heads,
                kv_heads=op.kv_heads,
                scale=op.scale,
                bias=op.distance_bias,
                behind=NO_LIMIT if op.behind is None else min(op.behind, NO_LIMIT),
                ahead=NO_LIMIT if op.ahead is None else min(op.ahead, NO_LIMIT),
            )
        case Pool():
            for index, mode in enumerate(op.modes):
                steps.add("pool", op.out, x=op.x, mode=mode, first=index * op.x.width)
        case Lookup() | Rope() | Attention() | Pick():
            decoders.add(steps, op)
        case _:
            items.add(steps, op)


def _add_linear(steps: Steps, op: Linear) -> None:
    first = 0
    sums = op.out.alike() if op.out in steps.halves else op.out  # for oneMKL, in fp32
    for slab in (op.weight if isinstance(op.weight, Stored) else Stored.of(op.weight)).slabs:
        epilogue: dict[str, Given] = {
            "bias": op.bias,
            "activation": op.activation,
            "gate": op.gate,
            "residual": op.residual,
            "first": first,
        }
        if slab.format is Format.F32:
            weight = _dense(steps, op, slab)
            steps.add("linear", op.out, x=op.x, weight=weight, sums=sums, winner=WINNER, **epilogue)
        else:
            blocks = matrices.quantized(steps.held, slab)
            steps.add("quantized_linear", op.out, x=op.x, **blocks, **epilogue)
        first += slab.rows


def _dense(steps: Steps, op: Linear, slab: Slab) -> Block:
    dtype = np.float32 if op.x.rows is Rows.SEQUENCES else steps.held.dtype
    key = slab if isinstance(op.weight, Stored) else op
    return matrices.dense(steps.held, key, slab, dtype)
