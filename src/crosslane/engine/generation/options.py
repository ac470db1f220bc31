"""What a caller asks of a generation, and what comes back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from crosslane.engine.arguments import fraction, whole_number
from crosslane.errors import InputError

MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1000
MAX_SCHEMA_CHARACTERS = 200_000
MANY = 2**31 - 1


class TokenLogprobs(NamedTuple):
    """Natural logs of the model's own probabilities: before penalties, temperature and filters."""

    logprob: float  # of the token that was picked
    top: list[tuple[int, float]]  # the likeliest token ids and theirs, best first


@dataclass(frozen=True)
class Generation:
    """Generated text, or one piece of a stream of it."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None  # None in a piece before the last
    prompt_tokens: int
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`, if asked for


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = 64  # None runs to the end of the context
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # how many alternatives to give for each token
    json_schema: dict[str, Any] | None = None

    @classmethod
    def checked(
        cls,
        max_tokens: object = 64,
        temperature: object = 0.0,
        top_k: object = None,
        top_p: object = 1.0,
        repetition_penalty: object = 1.0,
        presence_penalty: object = 0.0,
        frequency_penalty: object = 0.0,
        seed: object = None,
        stop: object = (),
        logprobs: object = None,
        json_schema: object = None,
    ) -> Self:
        return cls(
            _optional("max_tokens", max_tokens, 1, MANY),
            fraction("temperature", temperature, 0, 100),
            _optional("top_k", top_k, 1, MANY),
            fraction("top_p", top_p),
            fraction("repetition_penalty", repetition_penalty, 0.01, 100),
            fraction("presence_penalty", presence_penalty, -2, 2),
            fraction("frequency_penalty", frequency_penalty, -2, 2),
            _optional("seed", seed, -(2**63), 2**64 - 1),
            _stops(stop),
            _optional("logprobs", logprobs, 0, MAX_LOGPROBS),
            None if json_schema is None else json.loads(schema_text(json_schema)),
        )


def schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema must be a dict (a JSON object), not {type(schema).__name__}")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema cannot be written as JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(
            f"json_schema has {len(text):,} characters, and the limit is "
            f"{MAX_SCHEMA_CHARACTERS:,}; leave out its descriptions, or simplify it"
        )
    return text


def require_characters(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} holds U+{ord(text[error.start]):04X}, half of a surrogate pair, which is not "
            "a character; decode the text with the encoding that it was written in"
        ) from None


def _optional(name: str, value: object, least: int, most: int) -> int | None:
    return None if value is None else whole_number(name, value, least, most)


def _stops(stop: object) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise InputError(f"stop must be a string, or a list of at most {MAX_STOPS} strings")
    for each in stops:
        if not isinstance(each, str) or not 0 < len(each) <= MAX_STOP_CHARACTERS:
            raise InputError(
                f"each stop must be a string of 1 to {MAX_STOP_CHARACTERS:,} characters"
            )
        require_characters("a stop string", each)
    return tuple(stops)
