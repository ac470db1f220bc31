"""The op table for Programs that take items."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from crosslane.backends.reference import ReferenceBackend
from crosslane.program import Activation, Batch, ItemBuilder, Pooling, Window
from tests.backends.op_table import assert_close, attention, linear, norm, normal

# They run in this order on one lane, so that what a large batch leaves would show in a small one.
COUNTS = [19, 1, 3]
SAME = Window((3, 3), padding=(1, 1, 1, 1))
POINT = Window((1, 1))


def conv(b, rng, x, width, window, activation=Activation.NONE, groups=1, residual=None):
    depth = x.width // groups
    weight = normal(rng, width, *window.size, depth, scale=(depth * window.taps) ** -0.5)
    bias = normal(rng, width, scale=0.5)
    return b.conv(x, weight, bias, window, activation, groups=groups, residual=residual)


def affine(rng, width):
    return 1 + normal(rng, width, scale=0.2), normal(rng, width, scale=0.5)


def photo(b, rng, grid):
    return b.feed(grid, 3, scale=affine(rng, 3)[0] / 64, shift=normal(rng, 3, scale=0.2) - 2)


def feeds_case(b, rng):
    scale, shift = affine(rng, 37)
    b.join(b.feed((3, 5), 2), b.feed((3, 5), 37, planar=True, scale=scale, shift=shift))


def conv_case(grid, depth, width, window, groups, b, rng):
    conv(b, rng, b.feed(grid, depth), width, window, groups=groups)


def residual_case(groups, b, rng):
    x = b.feed((6, 5), 40)
    conv(b, rng, x, 40, SAME, Activation.RELU, groups, residual=x)


def window_case(grid, window, mode, counts_padding, b, rng):
    # All below zero, so that padding would win a max.
    x = b.feed(grid, 45, shift=np.full(45, -8, np.float32))
    b.window_pool(x, window, mode, counts_padding)


def scale_case(activation, b, rng):
    x, residual, gate = (b.feed((4, 3), 50) for _ in range(3))
    scale, shift = affine(rng, 50)
    b.scale(x, 3 * scale, shift, activation, residual=residual, gate=gate)


def excite_case(b, rng):
    x = b.feed((5, 7), 48)
    squeezed = linear(b, rng, b.window_pool(x, Window(x.grid), Pooling.MEAN), 12, Activation.RELU)
    b.scale(x, gate=linear(b, rng, squeezed, 48, Activation.SIGMOID))


def softmax_case(grid, width, log, b, rng):
    b.softmax(b.feed(grid, width, shift=normal(rng, width)), log)


def outputs_case(b, rng):
    x = b.feed((3, 4), 5)
    b.join(b.flatten(conv(b, rng, x, 33, SAME)), b.flatten(x), b.feed((1, 1), 7))


def mlp_case(b, rng):
    x = norm(b, rng, linear(b, rng, b.feed((1, 1), 70), 96, Activation.GELU))
    linear(b, rng, b.linear(x, normal(rng, 96, 96, scale=0.1), residual=x), 10)


def resnet_case(b, rng):
    relu, halving = Activation.RELU, Window((3, 3), (2, 2), (1, 1, 1, 1))
    x = conv(b, rng, photo(b, rng, (36, 30)), 32, Window((7, 7), (2, 2), (3, 3, 3, 3)), relu)
    x = b.window_pool(x, halving, Pooling.MAX)
    for window, shortcut in ((halving, Window((1, 1), (2, 2))), (SAME, None)):
        inner = conv(b, rng, conv(b, rng, x, 32, POINT, relu), 32, window, relu)
        x = conv(b, rng, x, 128, shortcut) if shortcut else x
        x = conv(b, rng, inner, 128, POINT, relu, residual=x)
    pooled = b.flatten(b.window_pool(x, Window(x.grid), Pooling.MEAN), for_head=True)
    linear(b, rng, pooled, 10)


def vit_case(b, rng):
    x = conv(b, rng, photo(b, rng, (42, 56)), 64, Window((14, 14), (14, 14)))
    x = b.patches(x, normal(rng, x.pixels + 2, 64))
    mixed = attention(b, rng, linear(b, rng, norm(b, rng, x), 192), 2, biased=False)
    x = b.linear(mixed, normal(rng, 64, 64, scale=0.1), residual=x)
    linear(b, rng, b.pool(norm(b, rng, x), Pooling.FIRST, Pooling.MEAN), 10)


@dataclass(frozen=True)
class Case:
    name: str
    write: Callable
    dtype: type = np.float32
    least_tolerance: float = 0

    def program(self):
        builder = ItemBuilder(self.dtype)
        self.write(builder, np.random.default_rng(zlib.crc32(self.name.encode())))
        return builder.build()

    def batch(self, count):
        program, rng = self.program(), np.random.default_rng(count)
        shape = count, program.form.size
        is_bytes = self.dtype is np.uint8
        items = rng.integers(256, size=shape, dtype=np.uint8) if is_bytes else normal(rng, *shape)
        return Batch.of_items(items, program.max_length)


CASES = [
    Case("feed-bytes", partial(photo, grid=(9, 11)), np.uint8),
    Case("feeds-joined", feeds_case),
    *(
        Case(f"conv-{name}", partial(conv_case, *shape))
        for name, *shape in [
            ("1x1", (7, 7), 96, 64, POINT, 1),
            ("1x1-strided", (7, 8), 64, 37, Window((1, 1), (2, 2)), 1),
            ("3x3", (9, 14), 64, 96, SAME, 1),
            ("3x3-odd", (5, 37), 50, 21, SAME, 1),
            ("stem", (23, 20), 3, 64, Window((7, 7), (2, 2), (3, 3, 3, 3)), 1),
            ("grey", (12, 12), 1, 6, Window((5, 5)), 1),
            ("lopsided", (11, 13), 20, 33, Window((2, 4), (3, 1), (0, 5, 2, 1), (2, 3)), 1),
            ("line", (1, 70), 8, 16, Window((1, 5), padding=(0, 2, 0, 2)), 1),
            ("whole", (4, 4), 24, 10, Window((4, 4)), 1),
            ("depthwise", (9, 8), 40, 40, Window((3, 3), (2, 2), (1, 1, 1, 1)), 40),
            ("depthwise-doubled", (6, 6), 10, 20, SAME, 10),
            ("grouped", (6, 7), 48, 72, SAME, 4),
        ]
    ),
    Case("conv-residual", partial(residual_case, 1)),
    Case("conv-depthwise-residual", partial(residual_case, 40)),
    *(
        Case(f"window-{name}", partial(window_case, *shape))
        for name, *shape in [
            ("max", (9, 12), Window((3, 3), (2, 2), (1, 1, 1, 1)), Pooling.MAX, False),
            (
                "max-dilated",
                (9, 8),
                Window((2, 3), (1, 2), (0, 1, 1, 2), (2, 2)),
                Pooling.MAX,
                False,
            ),
            ("mean", (6, 7), SAME, Pooling.MEAN, False),
            ("mean-with-padding", (6, 7), SAME, Pooling.MEAN, True),
            ("mean-whole", (17, 19), Window((17, 19)), Pooling.MEAN, False),
        ]
    ),
    *(Case(f"scale-{each.name.lower()}", partial(scale_case, each)) for each in Activation),
    Case("squeeze-and-excite", excite_case),
    Case("softmax-1000", partial(softmax_case, (1, 1), 1000, False)),
    Case("softmax-log", partial(softmax_case, (3, 2), 7, True)),
    Case("outputs", outputs_case),
    Case("mlp", mlp_case),
    Case("resnet", resnet_case, np.uint8),
    Case("vit", vit_case, np.uint8),
]


@cache
def expected(case, count):
    return ReferenceBackend().compile(case.program(), 1 << 16).run(case.batch(count))


def check(case, backend, counts=COUNTS):
    """Run `case` on `backend`, and compare every item with the reference's."""
    program = case.program()
    lane = backend.compile(program, max(counts) * program.max_length)
    try:
        for count in counts:
            got = lane.run(case.batch(count))
            assert_close(got, expected(case, count), case, backend.precision, f"{count} items")
    finally:
        lane.close()
