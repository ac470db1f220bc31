"""Files that are cut off, that lie, or whose weights are elsewhere."""

import sys
from contextlib import suppress

import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import crosslane
from crosslane.architectures.graph.importing import import_graph
from crosslane.checkpoints.graph import read_graph
from crosslane.errors import CheckpointError, InputError
from tests.graphs.sketch import Sketch, assert_matches
from tests.graphs.test_importing import refusal, spelled_norm, viewed

APART = {"save_as_external_data": True, "location": "weights", "size_threshold": 64}


def save(folder, **options):
    g = Sketch()
    folder.mkdir(exist_ok=True)
    return g.save(folder, g.linear(g.input(6), 6, 3), **options)


def rewrite(path, change):
    change(model := onnx.load(path, load_external_data=False))
    path.write_bytes(model.SerializeToString())
    return path


def point(key, value):
    def change(model):
        (entry,) = (each for each in model.graph.initializer[0].external_data if each.key == key)
        entry.value = value

    return change


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = (path := save(tmp_path)).read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="is cut off, or is not an ONNX model"):
            read_graph(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.graph.initializer[0].dims.append(2**40), "too little data"),
        (lambda m: m.graph.initializer[0].dims.append(-1), "negative"),
        (lambda m: m.graph.node.reverse(), "which nothing before gives"),
        (lambda m: m.graph.node.append(m.graph.node[0]), "given twice"),
        (lambda m: m.graph.node.pop(), "nothing gives the output"),
        (lambda m: setattr(m.opset_import[0], "version", 8), "export it with one from 9"),
        (lambda m: setattr(m.opset_import[0], "version", 999), "upgrade the onnx package"),
    ],
)
def test_a_lying_file_is_refused(tmp_path, change, words):
    assert words in refusal(rewrite(save(tmp_path), change))


def test_a_data_file_must_be_there_and_whole(tmp_path):
    assert_matches(path := save(tmp_path, **APART))
    data = tmp_path / "weights"
    data.write_bytes(data.read_bytes()[:-1])
    assert "weights is cut off" in refusal(path)
    data.unlink()
    assert "'weights', which is missing; copy that file" in refusal(path)
    assert "its length is wrong" in refusal(rewrite(path, point("length", str(2**50))))


def test_a_data_file_must_be_in_the_folder(tmp_path):
    path = save(tmp_path / "model", **APART)
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(outside)
    for location in ("../weights", str(outside), "link"):
        assert "outside its folder" in refusal(rewrite(path, point("location", location)))


def test_links_into_one_folder_are_followed_as_in_the_hubs_cache(tmp_path):
    save(tmp_path / "blobs", **APART)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to(tmp_path / "blobs" / name)
    with crosslane.load(snapshot / "model.onnx", "reference") as model:
        assert model.run({"x": [[0.0] * 6]})["add1"].any()


def test_what_stops_a_load_is_named(tmp_path, monkeypatch):
    assert "absent.onnx is not a file" in refusal(tmp_path / "absent.onnx")
    path = save(tmp_path)
    with pytest.raises(InputError, match="quantize is not for ONNX files"):
        crosslane.load(path, "reference", quantize="q8_0")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in refusal(path)


def varied():
    g = Sketch()
    x = spelled_norm(g, g.conv(g.input(1, 4, 4), 1, 4, 1, strides=[1, 1]))
    x = g.MaxPool(g.Mul(x, g.Sigmoid(x)), kernel_shape=[4, 4], ceil_mode=1)
    return g.model(g.Softmax(g.linear(viewed(g, x), 4, 1), axis=1)).SerializeToString()


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.dictionaries(st.integers(0, len(varied()) - 1), st.integers(0, 255), max_size=2))
def test_a_damaged_file_imports_or_is_refused(tmp_path, damage):
    content = bytearray(varied())
    for place, byte in damage.items():
        content[place] = byte
    (path := tmp_path / "model.onnx").write_bytes(content)
    with suppress(*[CheckpointError] if damage else ()):
        assert import_graph(read_graph(path)).outputs
