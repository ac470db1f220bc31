"""Real checkpoints meet the accuracy bounds."""

from functools import cache

import numpy as np
import pytest

import crosslane
from tests.architectures.real_texts import TEXTS
from tests.tiny_checkpoints import cosines, expected_logits, expected_vectors

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = [
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "how long should an egg be boiled"


@pytest.fixture
def load(hub_model, target):
    return lambda name: target.load(hub_model(name))


@cache
def vectors(name):
    return expected_vectors(name, TEXTS, batch_size=1)


@cache
def logits():
    return expected_logits(RERANKER, [QUERY] * len(TEXTS), TEXTS)[:, 0]


@cache
def probabilities():
    return expected_logits(CLASSIFIER, TEXTS).softmax(1)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedder(load, name, target, record_property):
    with load(name) as model:
        similarity = cosines(model.embed(TEXTS), vectors(name))
    record_property("cosine", f"least {similarity.min():.6f}, mean {similarity.mean():.6f}")
    if target.precision != "int8":
        assert similarity.min() >= target.least_cosine
    elif name == MINILM:
        assert similarity.min() >= target.least_cosine
        assert similarity.mean() >= 0.997
    else:  # no bound is promised; this catches a result that is plainly broken
        assert similarity.mean() >= 0.9


def test_reranker(load, target, record_property):
    with load(RERANKER) as model:
        actual = model.rerank(QUERY, TEXTS)
        if target.precision == "fp32":  # most scores are near 0, where the sigmoid hides an error
            np.testing.assert_allclose(model.rerank(QUERY, TEXTS, raw=True), logits(), atol=0.001)
    error = np.abs(actual - logits().sigmoid().numpy()).max()
    record_property("error", f"{error:.6f}")
    assert error <= target.score_tolerance


def test_classifier(load, target, record_property):
    with load(CLASSIFIER) as model:
        assert model.labels == ("NEGATIVE", "POSITIVE")
        actual = np.array([list(result.values()) for result in model.classify(TEXTS)])
    errors = np.abs(actual - probabilities().numpy())
    record_property("error", f"{errors.max():.6f}")
    assert (errors.mean() if target.precision == "int8" else errors.max()) <= target.score_tolerance


def test_pitfall_minilm_ignores_the_128_in_its_tokenizer_json(hub_model):
    usage = crosslane.Usage()
    with crosslane.load(hub_model(MINILM), "cpu", "fp32") as model:
        model.embed(["a"], usage=usage)
        cat, dog = model.embed(["word " * 150 + "cat", "word " * 150 + "dog"])
        assert (usage.tokens, model.max_length) == (3, 256)
    assert cat @ dog < 0.999
