"""fp8 in NumPy: the reference back end, rounding where the cuda back end does."""

import numpy as np
import torch

from crosslane.backends.cuda.fp8 import scales_of
from crosslane.backends.reference.ops import Held, evaluate
from crosslane.program import Activation
from tests.backends.op_table import Case, attention, embed, linear, norm, normal


def post_norm(b, rng):
    x = norm(b, rng, embed(b, rng, 96))
    x = norm(b, rng, linear(b, rng, attention(b, rng, linear(b, rng, x, 288), 3, False), 96), x)
    norm(b, rng, linear(b, rng, linear(b, rng, x, 400, Activation.GELU), 96), x)


def pre_norm(b, rng):
    x = embed(b, rng, 96)
    mixed = attention(b, rng, linear(b, rng, norm(b, rng, x), 288), 3, False)
    x = b.linear(mixed, normal(rng, 96, 96, scale=0.1), residual=x)
    hidden = linear(b, rng, norm(b, rng, x), 400, Activation.GELU)
    b.linear(hidden, normal(rng, 96, 400, scale=0.05), residual=x)


POST_NORM, PRE_NORM = Case("post-norm", post_norm), Case("pre-norm", pre_norm)


def to_fp8(numbers):
    """It saturates, as the GPU does."""
    return torch.tensor(numbers).float().clamp(-448, 448).to(torch.float8_e4m3fn)


def rounded(numbers, scale):
    return to_fp8(numbers / scale).float().numpy() * np.float32(scale)


def values_of(program, batch, in_fp8=True):
    """Each is as it would be before it is rounded."""
    scales, held, values = scales_of(program), Held(program, 0), {}
    for op in program.ops:
        seen = values
        if in_fp8 and op.out in scales.weights:
            seen = values | {op.x: rounded(values[op.x], scales.values[op.x])}
            held.matrices[op] = rounded(op.weight, scales.weights[op.out])
        values[op.out] = evaluate(op, seen, held, batch, None)
    return values


def mend_interpreter(monkeypatch):
    """Triton's loses the carry when it rounds up to a power of two, and misreads subnormals."""
    import triton.language as tl
    from triton.runtime import interpreter

    theirs = interpreter._convert_float

    def convert(numbers, source, target, *rest):
        if target == tl.float8e4nv:
            return to_fp8(numbers).view(torch.uint8).numpy()
        if source == tl.float8e4nv:
            exact = torch.tensor(numbers).view(torch.float8_e4m3fn).float().numpy()
            return exact.astype(f"float{target.primitive_bitwidth}")
        return theirs(numbers, source, target, *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
