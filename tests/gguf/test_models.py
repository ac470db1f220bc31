"""A file gives what its checkpoint gives, and what llama.cpp gives."""

import logging
import os
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

import crosslane
from benchmarks.generation.converting import quantize
from crosslane.architectures import build_decoder, generates
from crosslane.checkpoints import open_checkpoint
from crosslane.errors import CheckpointError
from crosslane.program import Format, Linear
from tests.gguf.writer import distance, our_logits, save, their_logits
from tests.tiny_checkpoints import TEXTS, cosines, edit_json

IDS = np.random.default_rng(0).integers(0, 256, 40).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "vocab_size": 400}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": LLAMA3 | TRAINED, "rope_theta": 500.0}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"head_dim": 16}),
        ("qwen3", {}),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | TRAINED}),
    ],
)
def test_logits_equal_the_checkpoints_and_llama_cpps(decoder, path, family, config):
    folder = decoder(family, **config)
    actual = our_logits(save(folder, path), IDS)
    assert distance(actual, our_logits(folder, IDS)) < 1e-5
    assert distance(actual, their_logits(path, IDS)) < 3e-3  # its cache is in fp16


@pytest.fixture(scope="module")
def wide(decoder, tmp_path_factory):
    return save(decoder(**WIDE), tmp_path_factory.mktemp("wide") / "f16.gguf", "F16")


@pytest.mark.parametrize(
    ("mix", "formats"),
    [
        ("Q8_0", {"Q8_0"}),
        ("Q4_0", {"Q4_0", "Q6_K"}),
        ("Q5_0", {"Q5_0", "Q6_K"}),
        ("Q4_K_M", {"Q4_K", "Q6_K"}),
        ("Q5_K_M", {"Q5_K", "Q6_K"}),
    ],
)
def test_llama_cpps_blocks_stay_blocks_and_give_its_logits(wide, path, caplog, mix, formats):
    program = build_decoder(open_checkpoint(quantize(wide, path, mix), None))
    linears = [op for op in program.ops if isinstance(op, Linear)]
    assert {slab.format.name for op in linears for slab in op.weight.slabs} == formats
    assert not caplog.records
    theirs = their_logits(path, IDS)
    assert distance(our_logits(path, IDS), theirs) < 0.05  # it rounds activations to 8 bits

    with crosslane.load(path, "cpu") as model:
        actual = model.logprobs(IDS)
    expected = theirs - np.log(np.exp(theirs).sum(1, keepdims=True))
    assert np.abs(actual - expected[range(len(IDS) - 1), IDS[1:]]).mean() < 0.07


@pytest.mark.parametrize("mix", ["BF16", "Q4_K_M", "Q5_K_M", "Q4_1", "Q3_K_M", "IQ4_NL"])
def test_values_equal_the_gguf_packages_exactly(wide, path, mix):
    weights = open_checkpoint(quantize(wide, path, mix), None).read_weights()
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for ours, theirs in (
        ("lm_head", "output"),
        ("model.embed_tokens", "token_embd"),
        ("model.layers.1.mlp.down_proj", "blk.1.ffn_down"),
    ):
        tensor = stored[f"{theirs}.weight"]
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(weights.read(f"{ours}.weight", *expected.shape), expected)
        assert np.array_equal(weights.matrix(f"{ours}.weight", *expected.shape).floats(), expected)


def test_other_types_are_dequantized_with_one_notice(wide, path, caplog):
    with caplog.at_level(logging.WARNING, "crosslane"):
        crosslane.load(quantize(wide, path, "Q2_K"), "reference").close()
    (notice,) = caplog.messages
    assert "Q2_K, Q3_K, which are dequantized" in notice


def test_any_run_of_query_rows_comes_in_transformers_order_as_blocks(decoder, sample):
    name = "model.layers.1.self_attn.q_proj.weight"
    original = open_checkpoint(decoder(), None).read_weights().read(name, 128, 64)
    expected = gguf.quantize(original, gguf.GGMLQuantizationType.Q8_0)
    (slab,) = open_checkpoint(sample, None).read_weights().matrix(name, 128, 64).slabs
    assert slab.format is Format.Q8_0
    for start in range(0, 128, 5):
        for stop in range(start, 129, 7):
            rows = slab.read(start, stop)
            assert rows.flags.c_contiguous
            assert np.array_equal(rows, expected[start:stop])


def test_chat_equals_the_checkpoints(decoder, path):
    chat = [{"role": "user", "content": "what is under the blue lighthouse?"}]
    with crosslane.load(save(decoder(), path), "reference") as ours:
        actual = ours.generate(chat, 8)
    with crosslane.load(decoder(), "reference") as original:
        assert actual == original.generate(chat, 8)


def test_a_decoder_with_a_pooling_type_embeds_its_last_token(decoder, path):
    keys = {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    save(decoder("qwen3"), path, keys=keys, tensors={"output.weight": None})
    assert not generates(open_checkpoint(path, None))
    with crosslane.load(path, "reference") as model:
        actual = model.embed(TEXTS[:3])

    theirs = llama_cpp.Llama(str(path), embedding=True, n_threads_batch=1, verbose=False)
    expected = np.array([theirs.embed(text, normalize=True) for text in TEXTS[:3]])
    assert np.abs(actual - expected).max() < 2e-3


@pytest.mark.parametrize(("pooling", "mode"), [(None, "mean"), (1, "mean"), (2, "cls")])
def test_bert_embeds_as_its_checkpoint_does(editable, path, pooling, mode):
    edit_json((folder := editable()) / "1_Pooling/config.json", pooling_mode=mode)
    texts = [text for text in TEXTS if len(text) < 40]
    actual = crosslane.load(save(folder, path, keys={"bert.pooling_type": pooling}), "reference")
    expected = crosslane.load(folder, "reference")
    assert cosines(actual.embed(texts), expected.embed(texts)).min() > 0.99999


def test_bert_reranks_as_its_checkpoint_does(tiny, path):
    folder = tiny("bert", "reranker")
    ours, original = (crosslane.load(it, "reference") for it in (save(folder, path), folder))
    documents = ["the cat sat", "a dog"]
    actual, expected = (model.rerank("a cat", documents) for model in (ours, original))
    assert actual == pytest.approx(expected)


def test_a_classifier_without_its_pooler_is_refused(tiny, path):
    save(tiny("bert", "reranker"), path, tensors={"cls.weight": None, "cls.bias": None})
    with pytest.raises(CheckpointError, match="pooler was left out"):
        open_checkpoint(path, None)


def test_checksums_see_one_changed_bit(sample, path):
    data = bytearray(sample.read_bytes())
    data[open_checkpoint(sample, None).file.tensors["output.weight"].stop - 1] ^= 1
    path.write_bytes(data)

    def checksums(file):
        checkpoint = open_checkpoint(file, None)
        weights = checkpoint.read_weights()
        weights.matrix("lm_head.weight", checkpoint.config.count("vocab_size"), 64)
        return weights.checksums()

    assert checksums(sample) == checksums(sample) != checksums(path)


def test_the_file_is_never_left_mapped_and_may_go_once_loaded(sample, path):
    path.write_bytes(sample.read_bytes())
    checkpoint = open_checkpoint(path, None)
    with crosslane.load(path, "cpu") as model:
        assert str(path) not in Path("/proc/self/maps").read_text()
        expected = model.generate("the cat", 4)
        os.truncate(path, 100)
        assert model.generate("the cat", 4).token_ids == expected.token_ids
    with pytest.raises(CheckpointError, match="changed while in use"):
        checkpoint.read_dialect()
