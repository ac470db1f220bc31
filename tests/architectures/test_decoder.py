"""The decoder's definition, on the reference back end, against Transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from crosslane.architectures import build_decoder, generates
from crosslane.backends.reference import ReferenceBackend
from crosslane.checkpoints import open_checkpoint
from crosslane.errors import CheckpointError
from crosslane.program import Step, Stretch
from tests.tiny_decoders import CONTEXT, FAMILIES, expected_logits, save_decoder

IDS = np.random.default_rng(0).integers(0, 350, 90).tolist()

_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _ORIGINAL | {"rope_type": "yarn"}
_WINDOW = {"use_sliding_window": True, "sliding_window": 20}

CASES = {family: (family, {}) for family in FAMILIES} | {
    "tied bf16": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "biases fp16": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float16"}),
    "ungrouped": ("llama", {"num_key_value_heads": 4, "head_dim": None, "hidden_act": "gelu"}),
    "llama has no window": ("llama", _WINDOW),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3}, "rope_theta": 500}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "llama3": ("llama", {"rope_scaling": _LLAMA3, "rope_theta": 500.0}),
    "llama3, new keys": ("llama", {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0}}),
    "yarn": ("qwen2", {"rope_scaling": _YARN}),
    "yarn, tuned": (
        "llama",
        {"rope_parameters": _YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}},
    ),
    "yarn, mscale": ("llama", {"rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn, narrow": ("qwen3", {"rope_scaling": _YARN | {"attention_factor": 0.8}, "head_dim": 8}),
    "window": ("mistral", {"sliding_window": 20}),
    "null window": ("mistral", {"sliding_window": None}),
    "window off": ("qwen2", {"sliding_window": 20, "max_window_layers": 0}),
    "late window": ("qwen2", _WINDOW | {"max_window_layers": 1}),
    "typed layers": ("qwen3", _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "padded": ("qwen3", {"head_dim": 40, "attention_bias": True, "rms_norm_eps": 0.1}),
    "ragged": ("qwen2", {"hidden_size": 72, "head_dim": 18, "intermediate_size": 50}),
}


def program_of(folder, quantize=None):
    return build_decoder(open_checkpoint(folder, None), quantize)


def logits_of(program, ids=IDS, ends=()):
    """After each of the ids, which go in by steps that stop at `ends`."""
    lane = ReferenceBackend().compile_paged(program, pages=4)
    spans = zip((0, *ends), (*ends, len(ids)), strict=True)
    steps = (Step.through([Stretch(ids[a:b], a, [3, 0, 2], b - a)]) for a, b in spans)
    return np.concatenate([lane.run(step) for step in steps])


def edited(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(("family", "config"), CASES.values(), ids=CASES)
def test_logits_equal_transformers_with_and_without_the_cache(tmp_path, family, config):
    program = program_of(save_decoder(tmp_path, family, **config))
    expected = expected_logits(tmp_path, IDS)
    assert program.max_length == CONTEXT
    assert generates(open_checkpoint(tmp_path, None))
    np.testing.assert_allclose(logits_of(program), expected, atol=3e-4)
    np.testing.assert_allclose(logits_of(program, ends=(31, 32, 33, 70)), expected, atol=3e-4)


def test_divisors_slow_each_frequency(tmp_path):
    linear = save_decoder(tmp_path / "a", rope_scaling={"type": "linear", "factor": 3})
    divided = save_decoder(tmp_path / "b", rope_divisors=[3] * 16)
    np.testing.assert_array_equal(logits_of(program_of(divided)), logits_of(program_of(linear)))


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_tied_tables_are_one_slab_under_either_name(tmp_path, name):
    path = save_decoder(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {key: x.copy() for key, x in load_file(path).items()}
    tensors[name] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    first, *_, last = program_of(tmp_path).ops
    assert first.words.slabs == last.weight.slabs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized by gptq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized by fp8"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor is 0"),
        ({"rope_scaling": _LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rope_divisors": [1, 2]}, "rope_divisors"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"layer_types": ["linear_attention"] * 2}, "'linear_attention' is not supported"),
        ({"layer_types": ["full_attention"]}, "an entry for each layer"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"head_dim": 31}, "in pairs"),
        ({"head_dim": 10**12}, "head_dim"),
        ({"intermediate_size": 10**12}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 10**12}, "no tensor model.layers.2"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        program_of(edited(save_decoder(tmp_path, "qwen3"), **changes))
