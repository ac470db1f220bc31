"""Random small graphs, against ONNX Runtime."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.graphs.sketch import Sketch, assert_matches

PLAIN = ("Relu", "Sigmoid", "Tanh", "Neg", "LeakyRelu", "HardSigmoid", "Identity")


class Grower:
    """Each step reads one of the tensors so far, and often another. Only images have rank 4."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.g = Sketch(self.pick(11, 13, 17, 19, 22), self.pick("batch", "batch", 1, 2), seed)
        shape = self.number(1, 4), self.number(3, 7), self.number(3, 7)
        self.tensors = [(self.g.input(*shape), shape)]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, least, most):
        return int(self.random.integers(least, most + 1))

    def grow(self):
        x, shape = self.pick(*self.tensors[-2:], self.tensors[-1], self.pick(*self.tensors))
        steps = [self.activate, self.scale, self.combine, self.combine, self.join, self.mix]
        if len(shape) == 3:
            steps += [self.conv, self.conv, self.conv, self.pool, self.excite, self.leave]
        self.tensors.append(self.pick(*steps)(x, shape))

    def other(self, fits):
        return self.pick(*(each for each in self.tensors if fits(each[1])))

    def activate(self, x, shape):
        g = self.g
        match self.number(0, 5):
            case 0:
                return g.Mul(x, g.Sigmoid(x)), shape
            case 1:
                return g.Clip(x, self.pick("", -1.5, 0.0, 0.5), self.pick("", -0.5, 6.0)), shape
        return getattr(g, self.pick(*PLAIN))(x), shape

    def scale(self, x, shape):
        g, each = self.g, self.g.weight(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        constant = self.pick(each, each[None], 0.7)
        steps = (
            lambda: g.batch_norm(x, shape[0]),
            lambda: g.Div(x, np.abs(constant) + 0.5),
            lambda: getattr(g, self.pick("Add", "Sub", "Mul"))(x, constant),
            lambda: g.Sub(constant, x),
        )
        return self.pick(*steps)(), shape

    def combine(self, x, shape):
        y, _ = self.other(lambda other: other == shape)
        return getattr(self.g, self.pick("Add", "Add", "Sub", "Mul"))(x, y), shape

    def join(self, x, shape):
        y, (more, *_) = self.other(lambda other: other[1:] == shape[1:])
        return self.g.Concat(x, y, axis=1), (shape[0] + more, *shape[1:])

    def mix(self, x, shape):
        """Along the channels, once they are last."""
        g, width, is_image = self.g, shape[0], len(shape) == 3
        x = g.Transpose(x, perm=[0, 2, 3, 1]) if is_image else x
        if (choice := self.number(0, 3)) == 0:
            x = g.Softmax(x, axis=-1)
        elif choice == 1 and g.opset >= 17:
            x = g.LayerNormalization(x, g.weight(width), g.weight(width), epsilon=0.1)
        else:
            x = g.linear(x, width, width := self.pick(width, 5))
        return g.Transpose(x, perm=[0, 3, 1, 2]) if is_image else x, (width, *shape[1:])

    def window(self, shape, dilates):
        sizes = [self.number(1, min(extent, 3)) for extent in shape[1:]]
        strides = [self.pick(1, 1, 2, 3) for _ in sizes]
        fits = [2 * size - 1 <= extent for size, extent in zip(sizes, shape[1:], strict=True)]
        dilations = [self.number(1, 2) if dilates and each else 1 for each in fits]
        pads = [self.number(0, size - 1) for size in sizes * 2]
        return sizes, strides, dilations, pads

    def conv(self, x, shape):
        g, channels = self.g, shape[0]
        groups = self.pick(1, *(n for n in range(1, channels + 1) if channels % n == 0))
        if self.number(0, 1):
            return g.conv(x, channels, channels, self.pick(1, 3), groups), shape
        sizes, strides, dilations, pads = self.window(shape, dilates=True)
        weight, options = g.weight(2 * groups, channels // groups, *sizes), {"strides": strides}
        if self.number(0, 2) == 0:
            options["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER")
            grid = [-(-extent // step) for extent, step in zip(shape[1:], strides, strict=True)]
            return g.Conv(x, weight, group=groups, **options), (2 * groups, *grid)
        grid = _places(shape, sizes, strides, dilations, pads)
        if self.number(0, 1):
            x, pads = g.Pad(x, [0, 0, *pads[:2], 0, 0, *pads[2:]]), [0] * 4
        y = g.Conv(x, weight, group=groups, dilations=dilations, pads=pads, **options)
        return y, (2 * groups, *grid)

    def pool(self, x, shape):
        sizes, strides, dilations, pads = self.window(shape, dilates=False)
        # Before opset 22, ONNX Runtime's shapes disagree with its results about the last window.
        ceil = self.number(0, 1) if self.g.opset >= 22 else 0
        options = {"kernel_shape": sizes, "strides": strides, "pads": pads, "ceil_mode": ceil}
        if self.number(0, 1):
            y = self.g.MaxPool(x, **options)
        else:
            y = self.g.AveragePool(x, count_include_pad=self.number(0, 1), **options)
        return y, (shape[0], *_places(shape, sizes, strides, dilations, pads, ceil))

    def excite(self, x, shape):
        g = self.g
        pooled = self.pick(g.GlobalAveragePool, g.GlobalMaxPool)(x)
        return g.Mul(g.Sigmoid(g.conv(pooled, shape[0], shape[0], 1)), x), shape

    def leave(self, x, shape):
        g = self.g
        if (choice := self.number(0, 2)) == 0:
            axes = {"axes": [2, 3]} if g.opset < 18 else {}
            return g.ReduceMean(x, *([] if axes else [[-1, -2]]), keepdims=0, **axes), shape[:1]
        return g.Flatten(x) if choice == 1 else g.Reshape(x, [0, -1]), (math.prod(shape),)


def _places(shape, sizes, strides, dilations, pads, ceil=0):
    grid = []
    for axis, (extent, step) in enumerate(zip(shape[1:], strides, strict=True)):
        room = extent + pads[axis] + pads[axis + 2] - (sizes[axis] - 1) * dilations[axis] - 1
        last = -(-room // step) if ceil else room // step
        grid.append(last + (last * step < extent + pads[axis] or not ceil))
    return grid


def random_graph(folder, seed, steps):
    grower = Grower(seed)
    for _ in range(steps):
        grower.grow()
    outputs = dict.fromkeys([grower.tensors[-1][0], grower.pick(*grower.tensors[1:])[0]])
    return grower.g.save(folder, *outputs)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(seed=st.integers(0, 2**32), steps=st.integers(1, 12))
def test_a_random_graph_matches(device, tmp_path, seed, steps):
    assert_matches(random_graph(tmp_path, seed, steps), device)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_matches_on_a_gpu(tmp_path, seed):
    assert_matches(random_graph(tmp_path, seed, 12), "cuda")
