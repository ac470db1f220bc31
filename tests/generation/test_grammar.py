"""Whatever the logits, output that ends is a value of the schema."""

import json
from dataclasses import replace
from functools import cache

import jsonschema_rs
import numpy as np
import pytest

from crosslane.engine.generation.grammar import Grammars
from crosslane.engine.generation.options import Options
from crosslane.engine.generation.sampling import Sampler
from crosslane.engine.generation.spelling import Speller
from crosslane.errors import InputError
from tests.generation.dialects import KINDS, dialect

VOCABULARY = 448  # padded: the tokenizers have fewer
PET = {
    "title": "Pet",
    "type": "object",
    "properties": {
        "not": {"type": "string", "maxLength": 6, "description": "a name, not a keyword"},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8, "x-unit": "legs"},
        "toys": {"type": "array", "items": {"$ref": "#/$defs/toy"}, "maxItems": 3},
    },
    "required": ["not", "legs", "toys"],
    "additionalProperties": False,
    "$defs": {"toy": {"anyOf": [{"enum": ["猫", {"if": 1}, None]}, {"type": "boolean"}]}},
}


@cache
def grammars(kind="byte-level"):
    assert dialect(kind).tokenizer.get_vocab_size() < VOCABULARY
    return Grammars(dialect(kind), VOCABULARY)


def generated(of, grammar, seed=0, favoured=(), temperature=1):
    random = np.random.default_rng(seed)
    sampler = Sampler(Options(temperature=temperature, top_p=0.9, seed=seed), [70], grammar)
    writer, text = Speller(of).start([70]), ""
    for _ in range(1500):
        logits = random.normal(0, 2, VOCABULARY).astype(np.float32)
        logits[list(favoured)] += 200
        token, _ = sampler.pick(logits)
        assert token < of.tokenizer.get_vocab_size()
        if token in of.stop_ids:
            return text + writer.flush()
        text += writer.add(token)
    pytest.fail(f"{text!r} does not end")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "schema",
    [PET, {"type": "string", "pattern": "^[a-c]{2}é$"}, {"type": "string", "format": "date"}],
)
def test_output_is_a_value_of_the_schema(kind, schema):
    grammar = grammars(kind).compile(schema)
    texts = {generated(dialect(kind), grammar, seed, temperature=seed % 2) for seed in range(8)}
    assert len(texts) > 1
    for text in texts:
        jsonschema_rs.validate(schema, json.loads(text))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wish", ["to stop", "to pad", "special and spare ids"])
def test_a_stubborn_model_still_completes_the_value(kind, wish):
    of = dialect(kind)
    favoured = {
        "to stop": of.stop_ids,
        "to pad": of.tokenizer.encode(" \n", add_special_tokens=False).ids,
        "special and spare ids": [*of.tokenizer.get_added_tokens_decoder(), VOCABULARY - 1],
    }
    text = generated(of, grammars(kind).compile(PET), favoured=favoured[wish])
    jsonschema_rs.validate(PET, json.loads(text))


def test_a_stop_id_that_is_ordinary_text_waits_for_the_end_too():
    of = replace(dialect(), stop_ids=frozenset(map(dialect().tokenizer.token_to_id, "~^")))
    grammar = Grammars(of, VOCABULARY).compile(PET)
    jsonschema_rs.validate(PET, json.loads(generated(of, grammar, favoured=of.stop_ids)))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"type": "string"}}}}, "'not'"),
        ({"anyOf": [{"type": "string", "maxlength": 3}]}, "maxlength"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "postcode"}, "postcode"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"enum": [1, 2**53 + 1]}, "9007199254740993"),
        ({"items": {"const": {"id": [-(2**60)]}}}, "must be a string"),
        ({"type": "text"}, "text"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "cannot be followed"),
        ({"properties": 3}, "properties"),
        (json.loads('{"items":' * 300 + "{}" + "}" * 300), "recursion"),
    ],
)
def test_what_would_not_be_enforced_is_refused(schema, words):
    with pytest.raises(InputError, match=f"json_schema .*{words}"):
        grammars().compile(schema)


def test_a_model_with_no_stop_id_is_refused():
    with pytest.raises(InputError, match="token to end on"):
        Grammars(replace(dialect(), stop_ids=frozenset()), VOCABULARY).compile(PET)


def test_only_the_latest_schemas_are_remembered():
    first = grammars().compile(PET)
    assert grammars().compile(dict(PET)) is first
    for number in range(40):
        grammars().compile({"const": number})
    assert grammars().compile(PET) is not first
