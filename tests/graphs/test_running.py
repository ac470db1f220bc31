"""`run`, and `crosslane plan`."""

import asyncio
import json
import os
import pickle
import shutil

import numpy as np
import pytest

import crosslane
from crosslane.errors import CrosslaneError, DeadlineError, InputError, NumericalError
from tests.cli.conftest import _calibrating_apart, _profiles, cli  # noqa: F401
from tests.graphs.sketch import Sketch, expected

ONES = {"a": np.ones((2, 2, 3), np.float32), "b": np.ones((2, 4), np.float32)}


@pytest.fixture
def path(tmp_path):
    g = Sketch()
    a, b = g.input(2, 3, name="a"), g.input(4, name="b")
    g.Sin(a)
    y = g.Relu(g.Add(g.linear(g.Flatten(a), 6, 4), g.Mul(b, g.Neg(-1e3))))
    return g.save(tmp_path, y, g.Transpose(g.linear(a, 3, 5), perm=[0, 2, 1]))


@pytest.fixture
def model(path):
    with crosslane.load(path, "reference") as model:
        yield model


def test_repr_gives_the_names_and_shapes(tmp_path):
    g = Sketch()
    a, b = g.input(2, 3, name="a"), g.input(name="b")
    path = g.save(tmp_path, g.Relu(b), g.Reshape(a, [-1, 3]))
    with crosslane.load(path, "reference") as model:
        assert repr(model).endswith(
            "model.onnx on reference in fp32: "
            "a [batch, 2, 3], b [batch] -> relu0 [batch], reshape1 [2 * batch, 3]>"
        )


def assert_same(outputs, wanted):
    assert outputs.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=1e-3, strict=True)
        assert outputs[name].flags.c_contiguous


@pytest.mark.parametrize("priority", ["online", "offline"])
@pytest.mark.parametrize("count", [1, 40_001])
def test_any_count_runs_in_bounded_batches(path, device, lanes, count, priority):
    inputs, wanted = expected(path, count)
    with crosslane.load(path, device, "fp32", threads=1) as model:
        assert_same(model.run(inputs, priority=priority), wanted)
        assert_same(asyncio.run(model.arun(inputs, priority=priority, timeout=60)), wanted)
    assert max(lanes.sequences("cpu") + lanes.sequences("gpu")) < 40_001


def test_calls_at_once_get_their_own_rows(path, model):
    inputs, wanted = expected(path, 20)

    async def together():
        return await asyncio.gather(
            *(model.arun({k: v[at : at + 2] for k, v in inputs.items()}) for at in range(0, 20, 2))
        )

    parts = asyncio.run(together())
    assert_same({name: np.concatenate([part[name] for part in parts]) for name in wanted}, wanted)


def test_an_empty_batch_gives_empty_outputs(model):
    outputs = model.run({name: array[:0] for name, array in ONES.items()})
    assert [array.shape for array in outputs.values()] == [(0, 4), (0, 5, 2)]


def test_any_layout_and_kind_of_float_is_taken(path, model):
    inputs, wanted = expected(path)
    strided = np.repeat(inputs["b"].astype(">f8"), 2, axis=1)[:, ::2]
    assert_same(model.run({"b": strided, "a": np.asfortranarray(inputs["a"])}), wanted)
    assert_same(model.run({name: array.tolist() for name, array in inputs.items()}), wanted)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (ONES["a"], "takes a dict with an array for each of ['a', 'b'], not ndarray"),
        ({"a": ONES["a"]}, "not ['a']"),
        (ONES | {"c": 1}, "not ['a', 'b', 'c']"),
        (ONES | {"a": ONES["a"][0]}, "'a' must have the shape [batch, 2, 3], not [2, 3]"),
        (ONES | {"b": ONES["b"][:1]}, "as many samples as each other, not {'a': 2, 'b': 1}"),
        (ONES | {"b": np.ones((2, 4), np.uint8)}, "'b' must hold floats, not uint8"),
        (ONES | {"b": [[1.0], [1.0, 2.0]]}, "'b' is not an array"),
        (ONES | {"b": [[0.0] * 4, [np.nan] * 4]}, "sample 1 of the input 'b' holds NaN"),
        (ONES | {"b": np.full((2, 4), 1e300)}, "sample 0 of the input 'b' holds NaN or infinity"),
        ({k: np.broadcast_to(v[0], (2**55, *v.shape[1:])) for k, v in ONES.items()}, "not fit"),
    ],
)
def test_bad_inputs_are_refused(model, inputs, words):
    with pytest.raises(InputError) as caught:
        model.run(inputs)
    assert words in str(caught.value)


def test_a_result_that_is_not_finite_names_its_sample(path, model):
    inputs, _ = expected(path, 30_000)
    inputs["b"][25_000] = 1e38
    with pytest.raises(NumericalError, match=r"^sample 25000 gets NaN or infinity") as caught:
        model.run(inputs)
    assert pickle.loads(pickle.dumps(caught.value)).index == 25_000


def test_a_call_can_time_out_and_a_model_be_closed(model, lanes):
    with lanes.held(), pytest.raises(DeadlineError):
        model.run(ONES, timeout=0.01)
    with pytest.raises(InputError, match="priority must be"):
        model.run(ONES, priority="soon")
    model.close()
    with pytest.raises(CrosslaneError, match="closed"):
        model.run(ONES)


@pytest.mark.parametrize("task", ["embed", "embed_chunks", "classify", "generate", "logprobs"])
def test_a_graph_does_nothing_else(model, task):
    with pytest.raises(InputError, match="it is an ONNX graph; give it arrays with run"):
        getattr(model, task)(["a"])


def test_other_models_do_not_run_arrays(tiny):
    with crosslane.load(tiny(), "reference") as model, pytest.raises(InputError, match="not an ON"):
        model.run(ONES)


def test_plan_accounts_for_every_node(cli, path):  # noqa: F811
    options = "--device", "cpu,reference", "--threads", 1, "--sizes", "1,5"
    content = json.loads(cli("plan", path, "--json", *options).out)
    assert [row["samples"] for row in content["rows"]] == [1, 5]
    graph = content["graph"]
    nodes = ["matmul2 (MatMul)", "add3 (Add)", "add6 (Add)"]
    assert {"op": "Linear + residual", "shape": [1, 1, 4], "nodes": nodes} in graph["ops"]
    assert (graph["folded"], graph["dropped"]) == (["neg4 (Neg)"], ["sin0 (Sin)"])
    assert graph["views"] == ["flatten1 (Flatten)", "transpose10 (Transpose)"]
    text = cli("plan", path, "--plot", "a.svg", *options).out
    assert "residual -> 1x1x4\n      matmul2 (MatMul), add3 (Add), add6 (Add)\n" in text
    assert "At 1 sample," in text
    assert "token" not in text
    assert "counts samples" in cli("plan", path, "--device", "cpu", "--sizes", "1048576,1").refusal


def test_plan_counts_images(cli, tmp_path):  # noqa: F811
    from tests.tiny_vision import save_vision

    folder = save_vision(tmp_path / "vit", "vit", "plain")
    text = cli("plan", folder, "--device", "cpu", "--threads", 1, "--sizes", 3).out
    assert "one batch of images" in text
    assert "\n     3 " in text
    assert "token" not in text


def test_any_kind_of_path_names_a_graph(path):
    [entry] = (each for each in os.scandir(path.parent) if each.name == path.name)
    with crosslane.load(entry, "reference") as model:
        inputs, wanted = expected(path, 2)
        assert_same(model.run(inputs), wanted)


def test_a_folder_is_no_graph(tiny, tmp_path):
    with crosslane.load(shutil.copytree(tiny(), tmp_path / "bert.onnx"), "reference") as model:
        assert model.embed(["a cat"]).shape == (1, model.dimensions)
