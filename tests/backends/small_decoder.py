"""A random decoder of any shape and format, with no checkpoint behind it."""

import numpy as np

from crosslane.program import Activation, Builder, Format, Stored
from tests.backends.op_table import normal

VOCABULARY = 41
QUANTIZED = [format_ for format_ in Format if format_ is not Format.F32]
_HALVES = {Format.Q4_K: slice(0, 4), Format.Q5_K: slice(0, 4), Format.Q6_K: slice(208, 210)}


def matrix(rng, rows, width, format_=Format.F32):
    """Random bytes, so that every bit of a block counts. Rows have a norm near 1."""
    if format_ is Format.F32:
        return Stored.of(normal(rng, rows, width, scale=width**-0.5))
    shape = rows * width // format_.block_weights, format_.block_bytes
    blocks = rng.integers(256, size=shape, dtype=np.uint8)
    scales = blocks[:, _HALVES.get(format_, slice(0, 2))].view(np.float16)
    scales[:] = normal(rng, *scales.shape)
    scales /= Stored.of(blocks, format_).floats().std() * width**0.5
    return Stored.of(blocks.reshape(rows, -1), format_)


def decoder(format_=Format.F32, layers=1, width=64, heads=2, kv_heads=1, head=32, behind=None):
    rng, b = np.random.default_rng(0), Builder(512, paged=True)

    def linear(x, *rows, activation=Activation.NONE, **others):
        weight = Stored.stacked(*(matrix(rng, count, x.width, format_) for count in rows))
        return b.linear(x, weight, normal(rng, len(weight), scale=0.1), activation, **others)

    def norm(x):
        return b.rms_norm(x, 1 + normal(rng, width, scale=0.2), 1e-5)

    x = b.lookup(words := matrix(rng, VOCABULARY, width, format_))
    for _ in range(layers):
        qkv = linear(norm(x), heads * head, kv_heads * head, kv_heads * head)
        frequencies = 1e4 ** -np.linspace(0, 1, head // 2)
        qkv = b.rope(qkv, heads, kv_heads, frequencies, 1.1, 1 + normal(rng, 2, head) / 5, 1e-6)
        mixed = b.attention(qkv, heads, head**-0.5, kv_heads=kv_heads, behind=behind, ahead=0)
        y = norm(x := linear(mixed, width, residual=x))
        gated = linear(y, width, gate=linear(y, width, activation=Activation.SILU))
        x = linear(gated, width, residual=x)
    b.linear(norm(b.pick(x)), words)
    return b.build()
