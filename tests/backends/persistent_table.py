"""Programs for the persistent kernel. Between them they use every phase, in each of its forms."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from crosslane.program import Activation, Pooling
from tests.backends import op_table, paged_table
from tests.backends.op_table import VOCABULARY, Case, linear, norm, stored

# Every count of row tiles, sequences that cross them, and small batches after large ones.
SHAPES = [(64,), (1,), (16,), (17, 15, 3), (1,) * 35, (20, 9)]
# Decodes of one and two sequences, two tokens of one, a step with no pick, and a page's end.
SCRIPT = [(30, 150), (1, 1), (2, 0), (1, 0), (0, 1), (1, 1)]


def post_norm(width, heads, head_width, inner, activation, biased, b, rng):
    x = norm(b, rng, op_table.embed(b, rng, width))
    for _ in range(2):
        qkv = linear(b, rng, x, 3 * heads * head_width)
        x = norm(b, rng, linear(b, rng, op_table.attention(b, rng, qkv, heads, biased), width), x)
        x = norm(b, rng, linear(b, rng, linear(b, rng, x, inner, activation), width), x)
    return x


def embedder(b, rng):
    b.pool(post_norm(96, 3, 32, 352, Activation.GELU, False, b, rng), *Pooling)


def classifier(b, rng):
    x = b.pool(post_norm(64, 1, 64, 96, Activation.RELU, True, b, rng), Pooling.FIRST)
    linear(b, rng, linear(b, rng, x, 72, Activation.TANH), 3)


def pre_norm(b, rng):
    """As ModernBERT: the first norm starts the residual stream."""
    x = norm(b, rng, op_table.embed(b, rng, 64))
    qkv = op_table.rope(b, rng, linear(b, rng, x, 4 * 96), 2, 1, normed=True)
    mixed = b.attention(qkv, 2, 0.05, kv_heads=1, behind=5, ahead=18)
    x = b.linear(mixed, stored(rng, 64, 192), residual=x)
    normed = norm(b, rng, x)
    gate = linear(b, rng, normed, 160, Activation.GELU_TANH)
    x = b.linear(
        b.linear(normed, stored(rng, 160, 64), gate=gate), stored(rng, 64, 160), residual=x
    )
    b.pool(norm(b, rng, x), Pooling.MEAN)


def wide(width, inner, b, rng):
    """A worker has several depths of a slot, and several columns of a norm."""
    x = norm(b, rng, op_table.embed(b, rng, width))
    b.pool(linear(b, rng, linear(b, rng, x, inner), 32), Pooling.MEAN)


def decoder(width, heads, kv_heads, behind, b, rng):
    words = stored(rng, VOCABULARY + 7, width, scale=1)
    x = op_table.decoder_layers(b, rng, words, op_table.Format.F32, heads, kv_heads, behind)
    b.linear(b.rms_norm(b.pick(x), np.ones(width, np.float32), 1e-6), words)


def wide_step(b, rng):
    x = b.pick(b.lookup(stored(rng, VOCABULARY, 4352, scale=1)))
    b.linear(b.rms_norm(x, np.ones(x.width, np.float32), 1e-6), stored(rng, 56, x.width))


CASES = [
    Case("embedder", embedder, pool_from=2),
    Case("classifier", classifier, least_tolerance=2e-2),
    Case("pre-norm", pre_norm),
    Case("decoder", op_table.decoder_case),
    Case("wide-384", partial(wide, 384, 416)),
    Case("wide-800", partial(wide, 800, 832)),
]
PAGED = [
    Case("paged", partial(decoder, 96, 4, 2, None), paged=True),
    Case("paged-wide", wide_step, paged=True),
    Case("paged-window", partial(decoder, 64, 9, 1, 37), paged=True),
]


def check(case, backend):
    if case.paged:
        paged_table.check(case, backend, SCRIPT)
    else:
        op_table.check(case, backend, SHAPES)


def always_wins(monkeypatch):
    """The persistent kernel does. Returns a list of the races that were asked about."""
    from crosslane.backends.cuda import lanes

    asked = []

    def get(shape):
        if not shape.startswith("pass "):
            return "mapped"
        asked.append(shape)
        return shape.split(": ")[1]

    monkeypatch.setattr(lanes, "choices", lambda _: SimpleNamespace(get=get))
    return asked
