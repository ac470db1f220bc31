"""ModernBERT, against Transformers and sentence-transformers."""

import json
from functools import cache

import numpy as np
import pytest

import crosslane
from tests.tiny_checkpoints import (
    MAX_LENGTH,
    TEXTS,
    assert_close,
    cosines,
    expected_logits,
    expected_vectors,
)

BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


def test_embedder(tiny, target):
    with target.load(tiny("modernbert")) as model:
        assert model.max_length == MAX_LENGTH
        actual = model.embed(TEXTS)
    assert cosines(actual, expected_vectors(tiny("modernbert"), TEXTS)).min() >= target.least_cosine


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "config", [{}, BIASED | {"classifier_pooling": "mean", "num_attention_heads": 4}], ids=str
)
def test_heads(tiny, config, device):
    folder, query = tiny("modernbert", "reranker", **config), "what is the cat"
    with crosslane.load(folder, device, "fp32") as model:
        expected = expected_logits(folder, [query] * len(TEXTS), TEXTS)[:, 0]
        assert_close(model.rerank(query, TEXTS, raw=True), expected)
    folder = tiny("modernbert", "classifier", **config)
    with crosslane.load(folder, device, "fp32") as model:
        actual = [list(result.values()) for result in model.classify(TEXTS)]
    assert_close(actual, expected_logits(folder, TEXTS).softmax(1))


def test_the_older_settings_are_followed(editable):
    folder = editable("modernbert")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {
        "global_rope_theta": 900.0,
        "local_rope_theta": 30.0,
        "global_attn_every_n_layers": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    with crosslane.load(folder, "reference") as model:
        assert_close(model.embed(TEXTS), expected_vectors(folder, TEXTS))


@pytest.mark.hub
def test_the_real_model(hub_model, target, record_property):
    from tests.architectures.real_texts import TEXTS

    name = hub_model("answerdotai/ModernBERT-base")
    with target.load(name) as model:
        assert model.max_length == 8192
        actual = model.embed(TEXTS)
    found = cosines(actual, real_vectors(name, tuple(TEXTS)))
    record_property("cosines", f"lowest {found.min():.6f}, mean {found.mean():.6f}")
    # A few texts are very sensitive to rounding: one gets 0.985 in PyTorch's own bf16.
    assert np.quantile(found, 0.15) >= target.least_cosine
    assert found.min() >= {"fp32": 0.99999, "int8": 0.85}.get(target.precision, 0.98)


@cache
def real_vectors(name, texts):
    return expected_vectors(name, list(texts), batch_size=1)
