"""The ways that a sound checkpoint can be stored."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from tokenizers import Tokenizer

import crosslane
from tests.tiny_checkpoints import (
    TEXTS,
    WIDTH,
    assert_close,
    edit_json,
    expected_logits,
    expected_vectors,
    save_modules,
)


def embed(folder, **options):
    return crosslane.load(folder, "reference").embed(TEXTS, **options)


def assert_matches(folder):
    assert_close(embed(folder), expected_vectors(folder, TEXTS))


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("lasttoken", "max", "cls")], ids=str)
def test_pitfall_pooling_is_as_the_modules_say(editable, mode):
    folder = editable("bert", "plain")
    save_modules(folder, Pooling(WIDTH, mode))
    assert_matches(folder)


def test_pitfall_dense_and_normalize_are_as_the_modules_say(editable):
    folder = editable("bert", "plain")
    torch.manual_seed(0)
    layers = Dense(WIDTH, 40), Dense(40, 10, bias=False, activation_function=torch.nn.Identity())
    save_modules(folder, Pooling(WIDTH, "cls"), *layers, Normalize())
    assert crosslane.load(folder, "reference").dimensions == 10
    assert_matches(folder)


def test_the_layout_of_early_sentence_transformers(editable):
    """The transformer in a subfolder, pooling as flags, and its own length and lower-casing."""
    source = editable("roberta", "plain")
    folder = source.with_name("early")
    shutil.copytree(source, folder / "0_Transformer")
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{name}": True for name in ("mean_tokens", "cls_token", "max_tokens")}
    files = {
        "modules.json": [
            {"name": path, "path": path, "type": f"sentence_transformers.models.{path[2:]}"}
            for path in ("0_Transformer", "1_Pooling", "2_Normalize")
        ],
        "0_Transformer/sentence_roberta_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, **flags},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert crosslane.load(folder, "reference").max_length == 20
    assert_matches(folder)


def test_a_cross_encoder_saved_with_a_prompt(tiny, tmp_path):
    options = {"prompts": {"ask": "query: "}, "default_prompt_name": "ask", "max_length": 30}
    oracle = CrossEncoder(str(tiny("bert", "reranker")), device="cpu", **options)
    oracle.save(str(tmp_path), create_model_card=False)
    actual = crosslane.load(tmp_path, "reference").rerank("the cat", TEXTS)
    assert_close(actual, oracle.predict([("the cat", text) for text in TEXTS]))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_prompts(editable, family, include_prompt):
    folder = editable(family, "plain")
    prompts = {"query": "query: ", "passage": "the passage is ", "other": "blue "}
    pooling = Pooling(WIDTH, ("mean", "weightedmean"), include_prompt=include_prompt)
    save_modules(folder, pooling, prompts=prompts, default_prompt_name="other")
    for ours, theirs in [(None, None), ("query", "query"), ("document", "passage")]:
        assert_close(
            embed(folder, prompt=ours), expected_vectors(folder, TEXTS, prompt_name=theirs)
        )


def test_query_and_document_are_no_prefix_if_the_checkpoint_has_none(tiny):
    folder = tiny("bert", "plain")
    for prompt in ("query", "document"):
        assert_close(embed(folder, prompt=prompt), embed(folder))


def test_a_saved_truncate_dim_is_the_width(tiny, editable):
    folder = editable()
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=8)
    assert_close(embed(folder), embed(tiny(), dimensions=8))


def test_a_stated_length_cannot_pass_the_position_table(tiny, editable):
    folder = editable("roberta")
    edit_json(folder / "tokenizer_config.json", model_max_length=1e30)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=9000)
    assert_close(embed(folder), embed(tiny("roberta")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_shards_in_each_type(editable, dtype):
    folder = editable("bert", "plain")
    model = transformers.AutoModel.from_pretrained(folder).to(dtype)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_matches(folder)


def test_gamma_and_beta_under_a_prefix(tiny, editable):
    path = editable() / "model.safetensors"
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(path).items()
    }
    save_file(tensors, path)
    assert_close(embed(path.parent), embed(tiny()))


@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "roberta"])
def test_a_vocabulary_with_no_tokenizer_json(tiny, editable, family):
    folder = editable(family, "reranker")
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    actual = crosslane.load(folder, "reference").rerank("The Cat", TEXTS, raw=True)
    expected = expected_logits(tiny(family, "reranker"), ["The Cat"] * len(TEXTS), TEXTS)
    assert_close(actual, expected[:, 0])


def test_tokens_added_to_a_vocabulary(editable):
    folder = editable("bert", "plain", vocab_size=400)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text(
        json.dumps({"lighthouse": tokenizer.get_vocab_size()})
    )
    assert_matches(folder)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False}),
        ("roberta", {"add_prefix_space": True}),
    ],
)
def test_tokenizer_config_overrides_tokenizer_json(editable, family, setting):
    folder = editable(family)
    edit_json(folder / "tokenizer_config.json", **setting)
    assert_matches(folder)


def test_pitfall_padding_and_truncation_in_tokenizer_json_are_ignored(tiny, editable):
    path = str(editable() / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(8)
    tokenizer.save(path)
    assert_close(embed(path.removesuffix("tokenizer.json")), embed(tiny()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(tiny, editable, encoding):
    folder = editable("roberta")
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_close(embed(folder), embed(tiny("roberta")))


def test_a_vocabulary_saved_by_a_windows_editor(tiny, editable):
    folder = editable()
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    path = folder / "vocab.txt"
    path.write_text(path.read_text("utf-8").replace("\n", " \r\n"), "utf-8-sig")
    assert_close(embed(folder), embed(tiny()))
