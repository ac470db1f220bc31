"""Whatever the body, a route's parser gives a sound job or a 4xx. No server is needed."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.architectures import build_encoder
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.generation.options import Generation, TokenLogprobs
from crosslane.engine.interface import Interface
from crosslane.errors import CrosslaneError
from crosslane.server.apis import ENDPOINTS
from crosslane.server.catalog import Catalog
from crosslane.server.faults import as_refusal, dialect_of
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.generation.order import Transcript
from crosslane.server.intake import Envelope, Intake
from crosslane.server.settings import Limits
from tests.server import bodies
from tests.server.bodies import places, replaced
from tests.tiny_checkpoints import MAX_LENGTH

VOCABULARY = 1000
GOOD = bodies.GOOD | bodies.GENERATING

pytestmark = pytest.mark.parametrize("path", ENDPOINTS)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)

words = st.sampled_from(["", " ", "\0", "cat " * 60, "<pad>", "<s>", "\ud800", "reranker", "text"])
strings = words | st.text(max_size=9)
integers = st.integers(-1, 70) | st.integers()
values = st.recursive(
    st.none() | st.booleans() | integers | st.floats() | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def catalog(tiny, decoder):
    dialect = open_checkpoint(decoder, None).read_dialect()
    models = {"writer": GeneratorInterface("writer", "fp32", dialect, VOCABULARY, MAX_LENGTH)}
    for head, family in (("embedder", "roberta"), ("reranker", "bert"), ("classifier", "bert")):
        checkpoint = open_checkpoint(tiny(family, head), None)
        models[head] = Interface(head, "fp32", build_encoder(checkpoint)[1], checkpoint.modules)
    return Catalog(models, Limits(), auto_truncate=True)


def check(catalog, path, body):
    """Whether it was accepted."""
    try:
        job = ENDPOINTS[path].prepare(Intake(catalog, Envelope(None, False, len(body), ())), body)
    except CrosslaneError as error:
        refusal = as_refusal(pickle.loads(pickle.dumps(error)))  # as it comes from a helper
        status, reply = dialect_of(path).error(refusal, "id")
        assert 400 <= status < 500
        json.dumps(reply, ensure_ascii=False).encode()
        return False
    parts = []
    if (batch := job.batch) is not None:
        signature = catalog.models[job.model].signature
        assert 0 < batch.lengths.min() <= batch.lengths.max() <= MAX_LENGTH
        assert 0 <= batch.tokens[0].min() <= batch.tokens[0].max() < signature.vocabulary
        rows = batch.token_count if job.by_token else batch.sequence_count
        parts = [np.ones((rows, signature.width), np.float32)]
    if (order := job.order) is not None:
        for ids, _ in pickle.loads(pickle.dumps(order)).choices():
            assert 0 < len(ids) <= MAX_LENGTH
            assert 0 <= min(ids) <= max(ids) < VOCABULARY
            logprobs = [TokenLogprobs(-1.0, [(200, -np.inf)])]
            parts.append(Transcript(Generation("a", [7], "stop", len(ids), logprobs)))
    assert json.loads(pickle.loads(pickle.dumps(job.finish))(catalog, parts))
    return True


def test_the_good_body_is_accepted(catalog, path):
    assert check(catalog, path, json.dumps(GOOD[path]).encode())


@quick
@given(st.data())
def test_any_value_in_any_place(catalog, path, data):
    at, part = data.draw(st.sampled_from(list(places(GOOD[path]))))
    alike = {str: strings, int: integers, list: st.lists(strings | st.lists(integers))}
    new = data.draw(alike.get(type(part), values) if data.draw(st.booleans()) else values)
    check(catalog, path, json.dumps(replaced(GOOD[path], at, new)).encode())


@quick
@given(st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3))
def test_any_bytes_in_any_place(catalog, path, at, removed, added):
    body = json.dumps(GOOD[path]).encode()
    at %= len(body)
    check(catalog, path, body[:at] + added + body[at + removed :])
