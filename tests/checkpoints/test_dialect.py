"""Where a decoder's chat template, special tokens and stop ids are found, and its shards."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from crosslane.checkpoints import open_checkpoint
from crosslane.errors import CheckpointError
from tests.tiny_decoders import CHAT_TEMPLATE, END, END_OF_TURN, START, save_decoder, tensors_of


def dialect_with(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return open_checkpoint(folder, None).read_dialect()


def test_the_usual_layout(tmp_path):
    dialect = dialect_with(save_decoder(tmp_path), chat_template="the file wins")
    assert dialect.chat_template == CHAT_TEMPLATE
    assert dialect.special_tokens == {
        "bos_token": START,
        "eos_token": END_OF_TURN,
        "pad_token": END,
    }
    assert dialect.stop_ids == set(map(dialect.tokenizer.token_to_id, (END, END_OF_TURN)))
    assert dialect.tokenizer.encode("yes").tokens == [START, "yes"]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (None, None),
        ("a", "a"),
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], "b"),
        ([{"name": "rag", "template": "a"}], None),
        ({"default": "a"}, "a"),
    ],
)
def test_a_template_in_the_settings(tmp_path, stated, expected):
    (save_decoder(tmp_path) / "chat_template.jinja").unlink()
    assert dialect_with(tmp_path, chat_template=stated).chat_template == expected


def test_stop_ids_come_from_every_place(tmp_path):
    save_decoder(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8.0, -1]}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<s>"}}')
    dialect = dialect_with(tmp_path)
    assert dialect.stop_ids == {7, 8, dialect.tokenizer.token_to_id(START)}


@pytest.mark.parametrize(
    "changes", [{"chat_template": 3}, {"chat_template": ["a"]}, {"bos_token": ["a"]}], ids=str
)
def test_a_bad_setting_is_named(tmp_path, changes):
    (save_decoder(tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        dialect_with(tmp_path, **changes)


def test_bad_stop_ids_are_named(tmp_path):
    with pytest.raises(CheckpointError, match="eos_token_id"):
        dialect_with(save_decoder(tmp_path, eos_token_id=["2"]))


def test_matrices_come_from_their_shards(tmp_path):
    tensors = tensors_of(save_decoder(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({k: x for k, x in tensors.items() if places[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    weights = open_checkpoint(tmp_path, None).read_weights()
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            np.testing.assert_array_equal(weights.matrix(name, *tensor.shape).floats(), tensor)
