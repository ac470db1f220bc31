"""What is fused, what is folded, and what is refused."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import crosslane
from crosslane.errors import CheckpointError
from tests.graphs.sketch import Sketch, assert_matches, session

LAST, FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        crosslane.load(path, "reference")
    return str(caught.value)


def image(g):
    """Once it has been through a Conv, its layout is fixed."""
    return g.conv(g.input(4, 5, 6), 4, 4)


def tanh_gelu(g, x):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), g.Sqrt(2 / math.pi))
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


def spelled_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [1]))
    variance = g.ReduceMean(g.Pow(centred, 2.0), [1])
    return g.Mul(g.Div(centred, g.Sqrt(g.Add(variance, 1e-3))), g.weight(4, 1, 1))


def unit(g, x, axes=(1,), bounds=(1e-12,), shape=None):
    return g.Div(x, g.Expand(g.Clip(g.ReduceL2(x, axes), *bounds), shape or g.Shape(x)))


def shuffled(g, x):
    pairs = g.Transpose(g.Reshape(x, [0, 2, 2, 5, 6]), perm=[0, 2, 1, 3, 4])
    return g.Reshape(pairs, [0, 4, 5, 6])


def viewed(g, x):
    batch = g.Unsqueeze(g.Gather(g.Shape(x), 0), [0])
    return g.Reshape(x, g.Concat(batch, [-1], axis=0))


def as_rows(g, x):
    rows = g.Reshape(g.Transpose(x, perm=LAST), [-1, 4])
    return g.Reshape(g.Gemm(rows, g.weight(4, 3), g.weight(3)), [-1, 30, 3])


CONV = "Conv 3x3"
AFTER_A_CONV = {
    "batch norm": (lambda g, x: g.Relu(g.Mul(g.batch_norm(x, 4), 3.0)), [f"{CONV} + relu"]),
    "shortcut": (
        lambda g, x: g.Relu(g.Add(x, g.batch_norm(g.conv(x, 4, 4), 4))),
        [CONV, f"{CONV} + residual + relu"],
    ),
    "second reader": (lambda g, x: g.Add(g.Relu(x), x), [CONV, "Scale + relu", "Scale + residual"]),
    "dead reader": (lambda g, x: (g.Sin(x), g.Relu(x))[1], [f"{CONV} + relu"]),
    "gelu": (
        lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5),
        [f"{CONV} + gelu"],
    ),
    "tanh gelu": (tanh_gelu, [f"{CONV} + gelu_tanh"]),
    "mish": (lambda g, x: g.Mul(g.Tanh(g.Softplus(x)), x), [f"{CONV} + mish"]),
    "hard swish": (
        lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0),
        [f"{CONV} + hard_swish"],
    ),
    "not quite silu": (
        lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.001))),
        [CONV, "Scale + sigmoid + gate"],
    ),
    "far bounds": (lambda g, x: g.Clip(x, -1e9, 1e7), None),
    "spelled norm": (spelled_norm, [CONV, "Norm"]),
    "normalize": (unit, [CONV, "Norm L2"]),
    "normalize a sample": (lambda g, x: unit(g, x, [1, 2, -1]), [CONV, "Flatten", "Norm L2"]),
    "normalize a sum, then scale": (
        lambda g, x: g.batch_norm(unit(g, g.Add(x, g.Relu(x))), 4),
        [CONV, "Scale + relu", "Norm L2 + residual"],
    ),
    "view": (lambda g, x: g.linear(viewed(g, x), 120, 3), [CONV, "Flatten", "Linear"]),
    "positions as rows": (as_rows, [CONV, "Linear"]),
    "norm before linear": (
        lambda g, x: g.linear(g.batch_norm(g.Flatten(x), 120), 120, 3),
        [CONV, "Flatten", "Linear"],
    ),
    "shuffle": (lambda g, x: g.conv(shuffled(g, x), 4, 2), [CONV, CONV]),
    "shuffle into groups": (lambda g, x: g.conv(shuffled(g, x), 4, 2, groups=2), None),
    "turned": (lambda g, x: g.Conv(g.Transpose(x, perm=[0, 1, 3, 2]), g.weight(2, 4, 2, 3)), None),
    "pad": (lambda g, x: g.conv(g.Pad(x, [0, 0, 1, 0, 0, 0, 2, 3]), 4, 2), [CONV, CONV]),
    "window past the grid": (
        lambda g, x: g.AveragePool(x, kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1),
        [CONV, "WindowPool 5x6 mean"],
    ),
    "mean of a side": (lambda g, x: g.ReduceMean(x, [2]), [CONV, "WindowPool 5x1 mean"]),
    "mean of channels": (lambda g, x: g.ReduceMean(x, [1], keepdims=0), [CONV, "Linear"]),
    "constant for each pixel": (lambda g, x: g.Add(x, g.weight(5, 6)), [CONV, "Flatten", "Scale"]),
    "computed weight": (
        lambda g, x: g.Conv(x, g.Transpose(g.Cast(g.weight(4, 2, 1, 1), to=1), perm=[1, 0, 2, 3])),
        [CONV, "Conv 1x1"],
    ),
}


@pytest.mark.parametrize("name", AFTER_A_CONV)
def test_nodes_become_ops(name, device, tmp_path):
    g, (write, wanted) = Sketch(), AFTER_A_CONV[name]
    ops = assert_matches(g.save(tmp_path, write(g, image(g))), device)
    assert ops[1:] == (wanted or ops[1:])


def test_an_output_is_not_fused_away(device, tmp_path):
    x = image(g := Sketch())
    ops = assert_matches(g.save(tmp_path, x, g.Relu(x), "x"), device)
    assert ops == ["Feed", CONV, "Scale + relu", "Join"]


def test_an_input_takes_the_layout_that_is_wanted(device, tmp_path):
    g = Sketch()
    x, _unused = g.Relu(g.Div(g.Sub(g.input(5, 6, 3), g.weight(3)), 2.0)), g.input(2)
    y = g.conv(g.Transpose(x, perm=FIRST), 3, 2)
    assert assert_matches(g.save(tmp_path, y), device) == ["Feed", "Scale + relu", CONV]
    z = g.linear(g.Transpose("x", perm=[0, 3, 1, 2]), 6, 2)
    assert assert_matches(g.save(tmp_path, y, z), device).count("Feed") == 2


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_runs_at_any_size(batch, tmp_path):
    g = Sketch(batch=batch)
    path = g.save(tmp_path, y := g.linear(g.Reshape(image(g), [batch, 120]), 120, 3))
    assert_matches(path)
    with crosslane.load(path, "reference") as model:
        assert model.run({"x": np.ones((7, 4, 5, 6))})[y].shape == (7, 3)


@pytest.mark.parametrize("write", [unit, lambda g, x: g.LpNormalization(x)])
def test_any_length_becomes_one_and_zeros_stay(write, target, tmp_path):
    """The squares of the short and the long vector are beyond fp16."""
    g = Sketch()
    path = g.save(tmp_path, y := write(g, g.input(70)))
    inputs = {"x": np.float32([[0], [1e-4], [1], [1e4]]) * g.weight(70)}
    with crosslane.load(path, target.device, target.precision, threads=1) as model:
        result = model.run(inputs)[y]
    share = 1e-5 if target.precision == "fp32" else 0.02
    np.testing.assert_allclose(result, session(path).run(None, inputs)[0], share, share / 100)
    assert not result[0].any()


def test_a_vector_far_shorter_than_eps_is_divided_by_eps(device, tmp_path):
    g = Sketch()
    path = g.save(tmp_path, y := unit(g, g.input(70), bounds=[1e-5]))
    inputs = {"x": 1e-9 * g.weight(2, 70)}
    with crosslane.load(path, device, "fp32", threads=1) as model:
        np.testing.assert_allclose(model.run(inputs)[y], session(path).run(None, inputs)[0], 1e-5)


MIXING = "it mixes the samples of a batch"
REFUSED = {
    "mean of the batch": (lambda g, x: g.Sub(x, g.ReduceMean(x, [0])), MIXING),
    "softmax of the batch": (lambda g, x: g.Softmax(x, axis=0), MIXING),
    "stack": (lambda g, x: g.Concat(x, x, axis=0), MIXING),
    "one row": (lambda g, x: g.Reshape(x, [1, -1]), MIXING),
    "fixed shape": (lambda g, x: g.Reshape(x, [1, 120]), "does not fit a batch of 2"),
    "over the count": (lambda g, x: g.Div(x, g.Cast(g.Size(x), to=1)), "the size of the batch"),
    "a row each": (lambda g, x: g.Add(x, g.weight(2, 4, 1, 1)), "differs for each sample"),
    "product of two": (lambda g, x: g.MatMul(x, x), "its input 1 must be a constant"),
    "along the width": (lambda g, x: g.linear(x, 6, 2), "pixels and channels to change places"),
    "lone erf": (lambda g, x: g.Mul(g.Erf(x), x), "Erf at erf1: the operator is not supported"),
    "elu": (lambda g, x: g.Elu(x), "Elu at elu1: the operator is not supported"),
    "normalize the batch": (lambda g, x: unit(g, x, [0]), MIXING),
    "normalize the width": (lambda g, x: unit(g, x, [3]), "pixels and channels to change places"),
    "large eps": (lambda g, x: unit(g, x, bounds=[0.5]), "eps of a normalize must be from 0 to"),
    "capped length": (lambda g, x: unit(g, x, bounds=[1e-12, 2.0]), "ReduceL2 at"),
    "another's length": (lambda g, x: g.Div(x, g.ReduceL2(g.Relu(x), [1])), "ReduceL2 at"),
    "wider length": (lambda g, x: unit(g, x, shape=[2, 1, 1, 1, 1]), "it expands a length"),
    "no stride": (lambda g, x: g.conv(x, 4, 4, strides=[0, 1]), "malformed"),
    "wrong weight": (lambda g, x: g.conv(x, 3, 4), "its weight takes 3 channels, not 4"),
    "nan": (lambda g, x: g.Relu(g.Mul(x, np.nan)), "Mul at mul1: its weights hold NaN"),
    "vast padding": (lambda g, x: g.conv(x, 4, 4, pads=[2**40] * 4), "a sample must have 1 to"),
    "vast padding and dilation": (
        lambda g, x: g.conv(g.conv(x, 4, 32), 32, 4, pads=[4000] * 4, dilations=[4000] * 2),
        "Conv at conv2: with its padding, a sample has over 1,073,741,824 numbers",
    ),
    "vast result": (lambda g, x: g.conv(x, 4, 32, pads=[4000] * 4), "a sample must have 1 to"),
    "vast constant": (lambda g, x: g.Add(x, g.ConstantOfShape([2**20] * 2)), "would take over 256"),
    "random": (lambda g, x: g.Add(x, g.RandomNormal(shape=[1])), "RandomNormal at"),
    "only a shape": (lambda g, x: g.Shape(x), "does not depend on any input's numbers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_use_is_refused(name, tmp_path):
    g, (write, words) = Sketch(), REFUSED[name]
    assert words in refusal(g.save(tmp_path, write(g, image(g))))


def test_every_fault_is_in_one_error(tmp_path):
    g = Sketch()
    x = g.Sin(g.Sin(g.Resize(image(g), "", [1.0, 1.0, 2.0, 2.0])))
    x = g.Softmax(g.linear(viewed(g, x), 480, 3), axis=0)
    x = g.Cos(tanh_gelu(g, g.Mystery(x, domain="com.example")))
    message = refusal(g.save(tmp_path, g.Sqrt(x)))
    assert "has 7 nodes that cannot be imported. Resize at resize1: the operator is not" in message
    for words in ("Sin at sin2, sin3:", f"softmax11: {MIXING}", "com.example.Mystery at", "Cos at"):
        assert words in message


def test_every_bad_input_is_in_one_error(tmp_path):
    g = Sketch()
    g.input(3, "height", 8, name="pixels")
    g.input(4, name="ids", dtype=TensorProto.INT64)
    message = refusal(g.save(tmp_path, g.Relu("pixels")))
    assert "['batch', 3, 'height', 8], so export it with only its first dimension" in message
    assert "'ids' is int64, so export it as float32" in message
