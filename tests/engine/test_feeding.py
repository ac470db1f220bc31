"""Bulk input goes through in slices, and nothing about the answer shows it."""

import random
from itertools import pairwise

import numpy as np
import pytest

import crosslane
from crosslane.backends import Lane
from crosslane.backends.reference import ReferenceBackend
from crosslane.engine import feeding
from crosslane.engine.packing import Packer
from crosslane.errors import TextError
from tests.tiny_checkpoints import MAX_LENGTH, WORDS, assert_close

BUDGET = 128
_random = random.Random(0)
TEXTS = [" ".join(_random.choices(WORDS, k=_random.randrange(60))) for _ in range(150)]


@pytest.fixture
def load(tiny, monkeypatch):
    """Loads a model whose batches and slices are small."""
    compile_program = ReferenceBackend.compile

    def load(head="embedder", budget=BUDGET):
        monkeypatch.setattr(feeding, "_MIN_SLICE", 1)
        monkeypatch.setattr(
            ReferenceBackend,
            "compile",
            lambda self, program: compile_program(self, program, budget),
        )
        return crosslane.load(tiny("bert", head), "reference")

    return load


@pytest.fixture
def batches(monkeypatch):
    """Every batch that a lane runs."""
    seen, run = [], Lane.run_timed

    def record(lane, batch, rows):
        seen.append(batch)
        return run(lane, batch, rows)

    monkeypatch.setattr(Lane, "run_timed", record)
    return seen


def test_slices_give_the_same_vectors_and_counts(load):
    sliced, whole = crosslane.Usage(), crosslane.Usage()
    assert_close(load().embed(TEXTS, usage=sliced), load(budget=10**6).embed(TEXTS, usage=whole))
    assert sliced == whole
    assert sliced.truncated == sum(len(text.split()) > MAX_LENGTH - 2 for text in TEXTS)


def test_slices_give_the_same_scores(load):
    whole = load("reranker", 10**6).rerank("the cat", TEXTS)
    assert_close(load("reranker").rerank("the cat", TEXTS), whole)


def test_slices_give_the_same_chunks(load):
    sliced, whole = load().embed_chunks(TEXTS), load(budget=10**6).embed_chunks(TEXTS)
    assert_close(sliced.vectors, whole.vectors)
    for name in ("index", "start", "end"):
        np.testing.assert_array_equal(getattr(sliced, name), getattr(whole, name))


def test_pitfall_batches_are_sized_by_tokens_and_are_full(load, batches):
    load().embed(TEXTS)
    assert max(batch.token_count for batch in batches) <= BUDGET
    for batch, following in pairwise(batches):
        assert batch.token_count + following.lengths[0] > BUDGET


def test_pitfall_an_input_above_the_batch_budget_is_answered(load):
    assert_close(load(budget=8).embed(TEXTS[:9]), load().embed(TEXTS[:9]))


def test_the_tokenizer_stays_one_slice_ahead(load, batches, monkeypatch):
    packed, leads, pack_texts = [], [], Packer.pack_texts

    def record(packer, texts, **options):
        packed.append(len(texts))
        leads.append(sum(packed) - sum(batch.sequence_count for batch in batches))
        return pack_texts(packer, texts, **options)

    monkeypatch.setattr(Packer, "pack_texts", record)
    load().embed(TEXTS)
    assert max(leads) <= 3 * max(packed) < len(TEXTS) / 2


def test_a_fault_in_a_late_slice_has_its_own_index(load):
    for text, options in [("\ud800", {}), ("cat " * 99, {"long_text": "refuse"})]:
        with pytest.raises(TextError) as caught:
            load().embed(["the dog"] * 400 + [text, "a"], **options)
        assert caught.value.index == 400
