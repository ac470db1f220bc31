"""Each family and head, against Transformers and sentence-transformers."""

from functools import cache

import numpy as np
import pytest

import crosslane
from tests.tiny_checkpoints import (
    FAMILIES,
    MAX_LENGTH,
    TEXTS,
    WIDTH,
    WORDS,
    assert_close,
    cosines,
    expected_logits,
    expected_vectors,
)

QUERY = "what is the cat"


@cache
def vectors(folder):
    return expected_vectors(folder, TEXTS)


@cache
def scores(folder):
    return expected_logits(folder, [QUERY] * len(TEXTS), TEXTS)[:, 0]


@cache
def logits(folder):
    return expected_logits(folder, TEXTS)


def table(results):
    return [list(result.values()) for result in results]


@pytest.mark.parametrize("family", FAMILIES)
def test_embedder(tiny, family, target):
    with target.load(tiny(family)) as model:
        assert (model.max_length, model.dimensions, model.labels) == (MAX_LENGTH, WIDTH, ())
        assert (model.device.partition(":")[0], model.precision) == (
            target.device,
            target.precision,
        )
        assert cosines(model.embed(TEXTS), vectors(tiny(family))).min() >= target.least_cosine


@pytest.mark.parametrize("family", FAMILIES)
def test_reranker(tiny, family, target):
    folder = tiny(family, "reranker")
    with target.load(folder) as model:
        actual = model.rerank(QUERY, TEXTS)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, scores(folder).sigmoid(), atol=target.score_tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_classifier(tiny, family, target):
    folder = tiny(family, "classifier")
    with target.load(folder) as model:
        results = model.classify(TEXTS)
        assert model.dimensions is None
        assert tuple(results[0]) == model.labels == ("red", "green", "blue")
    expected = logits(folder).softmax(1)
    np.testing.assert_allclose(table(results), expected, atol=target.score_tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_definition_agrees_value_for_value(tiny, family):
    """Far tighter than the promised bounds, which a slightly wrong definition could meet."""
    embedder, reranker = tiny(family), tiny(family, "reranker")
    assert_close(crosslane.load(embedder, "reference").embed(TEXTS), vectors(embedder))
    raw = crosslane.load(reranker, "reference").rerank(QUERY, TEXTS, raw=True)
    assert_close(raw, scores(reranker))


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_narrow_heads_are_padded(tiny, family, target):
    folder = tiny(family, "plain", hidden_size=78, num_attention_heads=3)
    with target.load(folder) as model:
        assert cosines(model.embed(TEXTS), vectors(folder)).min() >= target.least_cosine


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu"])
def test_a_plain_encoder_is_mean_pooled_with_its_own_activation(tiny, name):
    folder = tiny("bert", "plain", hidden_act=name, layer_norm_eps=0.01)
    assert_close(crosslane.load(folder, "reference").embed(TEXTS), vectors(folder))


def test_mpnet_buckets_at_every_distance(tiny):
    folder = tiny("mpnet", "plain", max_position_embeddings=302)
    texts = [" ".join(WORDS * 20)]
    assert_close(crosslane.load(folder, "reference").embed(texts), expected_vectors(folder, texts))


@pytest.mark.parametrize(
    ("head", "config"),
    [("classifier", {"problem_type": "multi_label_classification"}), ("reranker", {})],
)
def test_independent_labels_get_a_sigmoid(tiny, head, config):
    folder = tiny("bert", head, **config)
    results = crosslane.load(folder, "reference").classify(TEXTS)
    assert_close(table(results), logits(folder).sigmoid())
