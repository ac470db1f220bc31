"""The steps that decoders add, and the memory that they take."""

import numpy as np

from crosslane.backends.sycl import matrices
from crosslane.backends.sycl.steps import Steps
from crosslane.program import (
    PAGE_TOKENS,
    Attention,
    Format,
    Linear,
    Lookup,
    Pick,
    Program,
    Rope,
    Rows,
    Stored,
    Value,
)


def add(steps: Steps, op: Lookup | Rope | Attention | Pick) -> None:
    match op:
        case Lookup():
            (slab,), held = op.words.slabs, steps.held
            if slab.format is Format.F32:
                steps.add("lookup", op.out, words=matrices.dense(held, slab, slab, held.dtype))
            else:
                steps.add("quantized_lookup", op.out, **matrices.quantized(held, slab))
        case Rope():
            steps.add(
                "rope",
                op.out,
                qkv=op.qkv,
                heads=op.heads,
                kv_heads=op.kv_heads,
                frequencies=op.frequencies,
                magnitude=op.magnitude,
                norms=op.norms,
                epsilon=op.epsilon,
            )
        case Attention():
            _add_attention(steps, op)
        case Pick():
            steps.add("pick", op.out, x=op.x)


def page_bytes(program: Program, precision: str) -> int:
    return PAGE_TOKENS * program.cached_width * _number_bytes(precision)


def weight_bytes(program: Program, precision: str) -> int:
    weights = [op.words for op in program.ops if isinstance(op, Lookup)]
    linears = [op.weight for op in program.ops if isinstance(op, Linear)]
    weights += [weight for weight in linears if isinstance(weight, Stored)]
    slabs, size = {slab for weight in weights for slab in weight.slabs}, _number_bytes(precision)
    arrays = sum(weight.size for weight in linears if not isinstance(weight, Stored))
    return arrays * size + sum(matrices.device_bytes(slab, size) for slab in slabs)


def _number_bytes(precision: str) -> int:
    return 2 if precision == "fp16" else 4


def _add_attention(steps: Steps, op: Attention) -> None:
    held = steps.held
    shape = held.pages * PAGE_TOKENS, op.qkv.width - op.out.width
    steps.add(
        "paged_attention",
        op.out,
        qkv=op.qkv,
        cache=held.zeros(op, *shape, held.dtype is np.float16),
        # Where a small step's work-groups leave their parts of a softmax.
        shares=Value(Rows.SEQUENCES, op.heads * (op.head_width + 2)),
        share_rows=steps.limits.sequences,
        heads=op.heads,
        kv_heads=op.kv_heads,
        scale=op.scale,
        behind=steps.program.max_length if op.behind is None else op.behind,
    )
