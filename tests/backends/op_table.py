"""The op table: seeded programs that each put one op to work on ragged batches.

Every back end runs the same cases against the reference.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import gguf
import numpy as np

from crosslane.backends.reference import ReferenceBackend
from crosslane.program import Activation, Batch, Builder, Format, Pooling, Stored

VOCABULARY = 97
MAX_LENGTH = 160

# The largest error of any one row, relative to that row's norm.
TOLERANCE = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2, "int8": 8e-2}
# With quantized weights, a back end may round what they multiply to 8 bits, whatever its precision.
CODED_TOLERANCE = 2e-2
QUANTIZED = [format_ for format_ in Format if format_ is not Format.F32]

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


def stored(rng, rows, width, format_=Format.F32, scale=None):
    """Quantized ones are random bytes with sane scales, so that every bit of a block is tried."""
    scale = scale or width**-0.5
    if format_ is Format.F32:
        return Stored.of(normal(rng, rows, width, scale=scale))
    count = rows * width // format_.block_weights
    blocks = rng.integers(256, size=(count, format_.block_bytes), dtype=np.uint8)
    halves = blocks.view(np.float16)
    columns = {Format.Q4_K: [0, 1], Format.Q5_K: [0, 1], Format.Q6_K: [-1]}.get(format_, [0])
    halves[:, columns] = rng.uniform(0.5, 1, (count, len(columns))) * rng.choice(
        [-1, 1], (count, 1)
    )
    if format_ in (Format.Q4_K, Format.Q5_K):  # centred, or a layer would magnify all rounding
        halves[:, 1] *= 7.5 if format_ is Format.Q4_K else 15.5
    spread = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format_.name]).std()
    halves[:, columns] = halves[:, columns].astype(np.float32) * (scale / spread)
    return Stored.of(blocks.reshape(rows, -1), format_)


def rope(b, rng, qkv, heads, kv_heads, normed=False):
    width = qkv.width // (heads + 2 * kv_heads)
    frequencies = (1e4 ** -np.linspace(0, 1, width // 2, endpoint=False)).astype(np.float32)
    norms = 1 + normal(rng, 2, width, scale=0.2) if normed else None
    return b.rope(qkv, heads, kv_heads, frequencies, 1.1, norms, 1e-6)


def decoder_layers(b, rng, words, format_, heads=4, kv_heads=2, behind=None):
    def rms_norm(x):
        return b.rms_norm(x, 1 + normal(rng, x.width, scale=0.2), 1e-6)

    def linear(x, width, *rest, **options):
        return b.linear(x, stored(rng, width, x.width, format_), *rest, **options)

    x = b.lookup(words)
    for _ in range(2):
        qkv = rope(b, rng, linear(rms_norm(x), (heads + 2 * kv_heads) * 64), heads, kv_heads)
        mixed = b.attention(qkv, heads, 0.06, kv_heads=kv_heads, behind=behind, ahead=0)
        x = linear(mixed, x.width, residual=x)
        normed = rms_norm(x)
        inner = linear(normed, 256, gate=linear(normed, 256, None, Activation.SILU))
        x = linear(inner, x.width, residual=x)
    return x


def lookup_case(width, format_, b, rng):
    b.lookup(stored(rng, VOCABULARY, width, format_, scale=1))


def rms_norm_case(b, rng):
    b.rms_norm(embed(b, rng, 50), 1 + normal(rng, 50, scale=0.2), 1e-6)


def gated_case(b, rng):
    x = embed(b, rng, 50)
    gate = linear(b, rng, x, 50, Activation.SILU)
    b.linear(x, stored(rng, 50, 50), normal(rng, 50), gate=gate, residual=x)


def quantized_case(depth, parts, b, rng):
    weight = Stored.stacked(*(stored(rng, rows, depth, format_) for rows, format_ in parts))
    b.linear(embed(b, rng, depth), weight, normal(rng, len(weight), scale=0.5))


def rope_case(heads, kv_heads, head_width, normed, b, rng):
    rope(b, rng, embed(b, rng, (heads + 2 * kv_heads) * head_width), heads, kv_heads, normed)


def masked_case(heads, kv_heads, head_width, behind, ahead, b, rng):
    qkv = embed(b, rng, (heads + 2 * kv_heads) * head_width)
    b.attention(qkv, heads, 0.5 * head_width**-0.5, kv_heads=kv_heads, behind=behind, ahead=ahead)


def decoder_case(b, rng):
    b.pool(decoder_layers(b, rng, stored(rng, VOCABULARY, 96, scale=1), Format.F32), Pooling.LAST)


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
    paged: bool = False
    least_tolerance: float = 0

    def program(self):
        builder = Builder(MAX_LENGTH, self.paged)
        self.write(builder, np.random.default_rng(zlib.crc32(self.name.encode())))
        return builder.build()

    @cached_property
    def type_count(self):
        return self.program().table_sizes[1]

    def batch(self, lengths):
        rng = np.random.default_rng(lengths)
        batch = Batch.of([rng.integers(VOCABULARY, size=length) for length in lengths])
        batch.tokens[1] = rng.integers(self.type_count, size=batch.token_count)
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
    Case("lookup-50", partial(lookup_case, 50, Format.F32)),
    *(Case(f"lookup-{f.name.lower()}", partial(lookup_case, 512, f)) for f in QUANTIZED),
    Case("rms-norm", rms_norm_case),
    Case("linear-gated-residual", gated_case),
    *(
        Case(f"linear-{name}", partial(quantized_case, *shape), least_tolerance=CODED_TOLERANCE)
        for name, *shape in [
            *((f.name.lower(), 512, [(75, f)]) for f in QUANTIZED),
            ("q4_0-96", 96, [(160, Format.Q4_0)]),
            (
                "mixed",
                256,
                [(64, Format.Q4_K), (32, Format.Q4_K), (32, Format.F32), (9, Format.Q6_K)],
            ),
        ]
    ),
    Case("rope-3x32", partial(rope_case, 3, 1, 32, False)),
    Case("rope-4x96-normed", partial(rope_case, 4, 2, 96, True)),
    Case("attention-causal-grouped", partial(masked_case, 6, 2, 32, None, 0)),
    Case("attention-causal-window", partial(masked_case, 2, 1, 64, 40, 0)),
    Case("attention-local", partial(masked_case, 2, 2, 32, 5, 5)),
    Case("decoder-96", decoder_case),
    Case("head", head_case),
    Case("encoder-64", partial(encoder_case, 64, 2)),
    Case("encoder-78", partial(encoder_case, 78, 3)),
]


@cache
def expected(case, lengths):
    return ReferenceBackend().compile(case.program(), 1 << 16).run(case.batch(lengths))


def assert_rows_match(got, case, lengths, precision):
    assert_close(got, expected(case, lengths), case, precision, f"lengths {lengths}")


def assert_close(got, want, case, precision, where):
    assert (got.dtype, got.shape) == (np.float32, want.shape)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max(initial=0) <= max(TOLERANCE[precision], case.least_tolerance), (
        f"row {errors.argmax()} of {where} is off by {errors.max():.2g}"
    )


def check(case, backend, shapes=SHAPES):
    """Run `case` on `backend`, and compare every row with the reference's."""
    lane = backend.compile(case.program(), max(map(sum, shapes)))
    try:
        for lengths in shapes:
            assert_rows_match(lane.run(case.batch(lengths)), case, lengths, backend.precision)
    finally:
        lane.close()
