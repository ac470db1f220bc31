"""The op table: seeded programs that each put one op to work on ragged batches.

Every back end runs the same cases against the reference.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from crosslane.backends.reference import ReferenceBackend
from crosslane.program import Activation, Batch, Builder, Pooling

VOCABULARY = 97
MAX_LENGTH = 160

# The largest error of any one row, relative to that row's norm.
TOLERANCE = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2, "int8": 8e-2}

# Lengths on both sides of every tile size. They run in this order on one lane, so that what a
# large batch leaves in the arena would show in the small ones after it.
SHAPES = [(160, 1, 33, 64, 2, 65, 129, 31), (1,), (16,), (17, 15, 3), (1,) * 35]


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def embed(b, rng, width):
    tables = normal(rng, VOCABULARY, width), normal(rng, MAX_LENGTH, width), normal(rng, 2, width)
    return b.embed(*tables)


def linear(b, rng, x, width, activation=Activation.NONE):
    weight = normal(rng, width, x.width, scale=x.width**-0.5)
    return b.linear(x, weight, normal(rng, width, scale=0.5), activation)


def norm(b, rng, x, residual=None):
    weight, bias = 1 + normal(rng, x.width, scale=0.2), normal(rng, x.width, scale=0.2)
    bias[3] = 4  # an outlier channel, as trained models have
    return b.norm(x, weight, bias, 1e-5, residual)


def attention(b, rng, qkv, heads, biased):
    bias = normal(rng, heads, 2 * MAX_LENGTH - 1) if biased else None
    return b.attention(qkv, heads, 0.5 * (qkv.width / 3 / heads) ** -0.5, bias)


def norm_case(width, residual, b, rng):
    x = embed(b, rng, width)
    norm(b, rng, norm(b, rng, x) if residual else x, x if residual else None)


def linear_case(depth, width, activation, b, rng):
    linear(b, rng, embed(b, rng, depth), width, activation)


def attention_case(heads, head_width, biased, b, rng):
    attention(b, rng, embed(b, rng, 3 * heads * head_width), heads, biased)


def pool_case(width, modes, b, rng):
    b.pool(embed(b, rng, width), *modes)


def head_case(b, rng):
    pooled = b.pool(embed(b, rng, 72), Pooling.FIRST)
    linear(b, rng, norm(b, rng, linear(b, rng, pooled, 72, Activation.TANH)), 3)


def encoder_case(width, heads, b, rng):
    x = norm(b, rng, embed(b, rng, width))
    for _ in range(2):
        mixed = attention(b, rng, linear(b, rng, x, 3 * heads * 32), heads, biased=False)
        x = norm(b, rng, linear(b, rng, mixed, width), x)
        hidden = linear(b, rng, x, 4 * width, Activation.GELU)
        x = norm(b, rng, linear(b, rng, hidden, width), x)
    b.pool(x, Pooling.MEAN)


@dataclass(frozen=True)
class Case:
    name: str
    write: Callable
    pool_from: int = 0

    def program(self):
        builder = Builder(MAX_LENGTH)
        self.write(builder, np.random.default_rng(zlib.crc32(self.name.encode())))
        return builder.build()

    def batch(self, lengths):
        rng = np.random.default_rng(lengths)
        batch = Batch.of([rng.integers(VOCABULARY, size=length) for length in lengths])
        batch.tokens[1] = rng.integers(2, size=batch.token_count)
        return Batch(batch.tokens, batch.offsets, self.pool_from)


CASES = [
    Case("embed-64", partial(embed, width=64)),
    Case("embed-50", partial(embed, width=50)),
    Case("norm-384", partial(norm_case, 384, False)),
    Case("norm-50-residual", partial(norm_case, 50, True)),
    Case("linear-384x96", partial(linear_case, 384, 96, Activation.NONE)),
    Case("linear-50x37", partial(linear_case, 50, 37, Activation.NONE)),
    Case("linear-1640x288", partial(linear_case, 1640, 288, Activation.GELU)),
    *(
        Case(f"linear-{activation.name.lower()}", partial(linear_case, 64, 128, activation))
        for activation in Activation
    ),
    Case("attention-3x32", partial(attention_case, 3, 32, False)),
    Case("attention-2x64-biased", partial(attention_case, 2, 64, True)),
    Case("attention-1x96", partial(attention_case, 1, 96, False)),
    *(Case(f"pool-{mode.name.lower()}", partial(pool_case, 64, [mode])) for mode in Pooling),
    Case("pool-all-after-prompt", partial(pool_case, 50, list(Pooling)), pool_from=2),
    Case("head", head_case),
    Case("encoder-64", partial(encoder_case, 64, 2)),
    Case("encoder-78", partial(encoder_case, 78, 3)),
]


@cache
def expected(case, lengths):
    return ReferenceBackend().compile(case.program(), 1 << 16).run(case.batch(lengths))


def assert_rows_match(got, case, lengths, precision):
    want = expected(case, lengths)
    assert (got.dtype, got.shape) == (np.float32, want.shape)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() <= TOLERANCE[precision], (
        f"row {errors.argmax()} of lengths {lengths} is off by {errors.max():.2g}"
    )


def check(case, backend, shapes=SHAPES):
    """Run `case` on `backend`, and compare every row with the reference's."""
    lane = backend.compile(case.program(), max(map(sum, shapes)))
    try:
        for lengths in shapes:
            assert_rows_match(lane.run(case.batch(lengths)), case, lengths, backend.precision)
    finally:
        lane.close()
