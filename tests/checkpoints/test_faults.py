"""A faulty checkpoint gets one CheckpointError that names the file and the cause."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import crosslane
from crosslane.errors import CheckpointError, InputError
from tests.tiny_checkpoints import edit_json

JSON_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
]


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        crosslane.load(folder, "reference")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def set_modules(folder, *modules):
    entries = [{"type": kind, "path": path} for kind, path in modules]
    (folder / "modules.json").write_text(json.dumps(entries))


@pytest.mark.parametrize("share", [0, 0.01, 0.9])
@pytest.mark.parametrize("name", [*JSON_FILES, "model.safetensors"])
def test_a_cut_off_file(editable, name, share):
    folder = editable()
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * share)])
    assert str(folder / name) in refusal(folder)


@pytest.mark.parametrize("content", [b"7", b"[7]", b'{"\xe9": 1}', b"[" * 100_000], ids=len)
@pytest.mark.parametrize("name", JSON_FILES)
def test_json_of_the_wrong_kind(editable, name, content):
    folder = editable()
    (folder / name).write_bytes(content)
    assert str(folder / name) in refusal(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors", "1_Pooling/config.json"]
)
def test_a_missing_file(editable, name):
    folder = editable()
    (folder / name).unlink()
    assert f"{(folder / name).parent} has no {(folder / name).name}" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("config.json", "model_type", "gpt2", "'gpt2' is not supported; use a model with bert,"),
        ("config.json", "model_type", None, "model_type is missing"),
        ("config.json", "hidden_act", "mish", "'mish' is not supported"),
        ("config.json", "position_embedding_type", "relative_key", "'relative_key' is not"),
        ("config.json", "is_decoder", True, "is_decoder True is not supported"),
        ("config.json", "auto_map", {"AutoModel": "custom.Model"}, "its own code"),
        ("config.json", "hidden_size", "64", "hidden_size is '64'; set it to a whole number"),
        ("config.json", "num_hidden_layers", 0, "set it to 1 or more"),
        ("config.json", "num_attention_heads", 5, "must be a multiple of"),
        ("tokenizer_config.json", "truncation_side", "left", "'left' is not supported"),
        ("sentence_bert_config.json", "max_seq_length", -1, "set it to 1 or more"),
        ("sentence_bert_config.json", "query_length", 32, "query_length 32 is not supported"),
        ("config_sentence_transformers.json", "prompts", {"query": 1}, "set it to a string"),
        ("config_sentence_transformers.json", "default_prompt_name", "absent", "'absent'"),
        ("1_Pooling/config.json", "pooling_mode", ["mean", "median"], "'median'"),
    ],
)
def test_a_setting_that_cannot_be_followed(editable, name, key, value, cause):
    folder = editable()
    edit_json(folder / name, **{key: value})
    message = refusal(folder)
    assert message.startswith(str(folder / name))
    assert cause in message


def test_labels_that_would_collide(editable):
    folder = editable("bert", "classifier")
    edit_json(folder / "config.json", id2label={"0": "a", "1": "b", "2": "a"})
    assert "id2label" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"intermediate_size": 100}, "has shape [96, 64], but the config implies [100, 64]"),
        ({"num_hidden_layers": 3}, "has no tensor encoder.layer.2."),
    ],
)
def test_weights_of_another_model(editable, change, cause):
    folder = editable()
    edit_json(folder / "config.json", **change)
    assert "model.safetensors" in refusal(folder)
    assert cause in refusal(folder)


def test_quantized_weights(editable):
    path = editable() / "model.safetensors"
    save_file({name: value.astype(np.int8) for name, value in load_file(path).items()}, path)
    assert "stored as I8" in refusal(path.parent)


def test_a_pickle_is_never_read(editable):
    folder = editable()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never read" in refusal(folder)


def test_a_tokenizer_with_no_special_tokens(editable):
    folder = editable()
    edit_json(folder / "tokenizer.json", post_processor=None)
    assert "special tokens" in refusal(folder)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LSTM", "my_code.Pooling"])
def test_an_unknown_module_is_named(editable, kind):
    folder = editable()
    set_modules(folder, ("sentence_transformers.models.Transformer", ""), (kind, "1_Pooling"))
    assert f"{kind!r} is not supported" in refusal(folder)


def test_modules_out_of_order(editable):
    folder = editable()
    kinds = ("Transformer", "Pooling", "Normalize", "Dense")
    set_modules(folder, *((f"sentence_transformers.models.{kind}", "") for kind in kinds))
    assert "Dense is out of place" in refusal(folder)


@pytest.mark.parametrize("way", ["../model", "1_Pooling/../../model", "{folder}", "..\\model"])
def test_paths_stay_inside_the_folder(editable, way):
    folder = editable()
    way = way.format(folder=folder)
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    index = {"weight_map": {"tensor": f"{way}/shard.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "index.json names" in refusal(folder)
    set_modules(folder, ("sentence_transformers.models.Transformer", way))
    assert "modules.json names" in refusal(folder)


def test_names_that_are_not_a_model(tiny, tmp_path):
    assert "there is no folder" in refusal(tmp_path / "absent")
    assert "there is no folder" in refusal("./absent")
    assert "there is no folder" in refusal("long" * 2000)
    assert "is a file; give the folder" in refusal(tiny() / "config.json")
    assert "has no config.json" in refusal(tmp_path)
    for name in ("", None):
        with pytest.raises(InputError, match="a hub name or a folder"):
            crosslane.load(name, "reference")
    with pytest.raises(InputError, match="no revisions"):
        crosslane.load(tiny(), "reference", revision="main")


def test_pooling_with_no_list_of_modules(editable):
    folder = editable()
    (folder / "modules.json").unlink()
    assert "has 1_Pooling but no modules.json" in refusal(folder)
