"""Output held to a JSON schema: llguidance says which tokens may come next."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from crosslane.checkpoints.dialect import Dialect
from crosslane.engine.generation.options import schema_text
from crosslane.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Between two of JSON's tokens. With no bound, a model with nothing to say would pad for ever.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
_REMEMBERED = 32
# llguidance refuses those of JSON Schema's keywords that it lacks, but passes over a misspelt one.
_HOLD_SCHEMAS = {
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"),
}
_NAME_SCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}
_CONSTRAINTS = {
    *("$ref", "const", "enum", "exclusiveMaximum", "exclusiveMinimum", "format", "maxItems"),
    *("maxLength", "maxProperties", "maximum", "minItems", "minLength", "minProperties"),
    *("minimum", "multipleOf", "pattern", "required", "type"),
}
_NOTES = {
    *("$anchor", "$comment", "$id", "$schema", "contentEncoding", "contentMediaType", "default"),
    *("deprecated", "description", "discriminator", "example", "examples", "id", "readOnly"),
    *("title", "writeOnly"),
}


class Grammars:
    """One model's compiled schemas. Any thread may call it."""

    def __init__(self, dialect: Dialect, vocabulary: int) -> None:
        self._dialect, self._vocabulary = dialect, vocabulary
        self._stops = sorted(id_ for id_ in dialect.stop_ids if id_ < vocabulary)
        self._lock = Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled: dict[str, Grammar] = {}  # the least lately used comes first

    def compile(self, json_schema: Mapping[str, Any]) -> Grammar:
        """The first call indexes the vocabulary, which can take a second."""
        text = schema_text(json_schema)
        _check_keywords(json_schema)
        with self._lock:
            grammar = self._compiled.get(text)
            tokenizer = self._tokenizer = self._tokenizer or self._index()
        if grammar is None:
            grammar = Grammar(_matcher(tokenizer, text), self._vocabulary, self._stops)
            grammar.start().allowed()  # no value may be able to start
        with self._lock:
            self._compiled.pop(text, None)
            self._compiled[text] = grammar
            if len(self._compiled) > _REMEMBERED:
                del self._compiled[next(iter(self._compiled))]
        return grammar

    def _index(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        tokenizer, stops = self._dialect.tokenizer, self._stops
        if not stops:
            raise InputError("json_schema needs a token to end on, and this model names none")
        size = max(self._vocabulary, tokenizer.get_vocab_size())
        try:
            return LLTokenizer(tokenizer.to_str(), size, stops, LLTokenizer.json_slices())
        except ValueError as error:
            raise InputError(
                f"json_schema cannot be used with this model's tokenizer ({error}); leave it out"
            ) from None


@dataclass(frozen=True)
class Grammar:
    unused: LLMatcher
    vocabulary: int
    stops: list[int]

    def start(self) -> Matcher:
        return Matcher(self)


class Matcher:
    """One sequence's place in a Grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.unused.deep_copy()

    def allowed(self) -> NDArray[np.intp]:
        """The ids that may come next. A stop id is among them only if the value is complete."""
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        bits = np.unpackbits(packed, count=self._grammar.vocabulary, bitorder="little")
        if not self._matcher.is_accepting():
            bits[self._grammar.stops] = 0  # one that is not special would pass as text
        ids = np.flatnonzero(bits.view(np.bool_))
        if self._matcher.is_error() or not len(ids):
            cause = _briefly(self._matcher.get_error()) or "no token can come next"
            raise InputError(f"json_schema cannot be followed further ({cause}); simplify it")
        return ids

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`


def _check_keywords(schema: object) -> None:
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, Mapping):
            for key, value in part.items():
                # An extension is a note too, but x-guidance could switch the checks off.
                is_note = key in _NOTES or (str(key).startswith("x-") and key != "x-guidance")
                if key in _NAME_SCHEMAS and isinstance(value, Mapping):
                    pending += value.values()
                elif key in _HOLD_SCHEMAS or key in _NAME_SCHEMAS:
                    pending.append(value)
                elif key in ("const", "enum"):
                    json.loads(json.dumps(value), parse_int=_check_integer)
                elif key not in _CONSTRAINTS and not is_note:
                    raise _unsupported(f"it has the keyword {key!r}")


def _check_integer(digits: str) -> None:
    """llguidance holds a constant as a double, and would write the rounded one."""
    if abs(int(digits)) > 2**53:
        raise _unsupported(f"the constant {digits:.40} is past 2**53, so it must be a string")


def _matcher(tokenizer: LLTokenizer, schema: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    try:
        source = LLMatcher.grammar_from_json_schema(
            schema, overrides={"whitespace_pattern": _WHITESPACE}
        )
    except ValueError as error:
        raise _unsupported(str(error)) from None
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    # A warning means that some part of the schema would not be enforced.
    if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise _unsupported(faults[0])
    return matcher


def _unsupported(cause: str) -> InputError:
    return InputError(f"json_schema is not supported ({_briefly(cause)}); change that part")


def _briefly(message: str) -> str:
    return " ".join(message.split())[:300]
