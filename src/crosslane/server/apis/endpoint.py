"""A route that takes JSON."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import orjson

from crosslane.server.faults import Fault, Refusal
from crosslane.server.intake import Intake
from crosslane.server.job import Job

T = TypeVar("T")

Body = bytes | memoryview
Positive = Annotated[int, msgspec.Meta(ge=1)]

_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]\w\w[^\\]+$")


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    requests: tuple[Any, ...]  # the shapes that it takes
    replies: tuple[Any, ...]
    prepare: Callable[[Intake, Body], Job]
    scores: bool = False  # it may rank documents or generate, which somebody waits for
    runs_model: bool = True
    generates: bool = False  # and so its reply may be a stream


def parse(body: Body, shape: type[T]) -> T:
    try:
        return _decoder(shape).decode(body)  # type: ignore[no-any-return, arg-type]
    except msgspec.ValidationError as error:
        raise Refusal(Fault.VALUE, f"{error}; see /openapi.json") from None
    except msgspec.DecodeError as error:
        problem = _why_not_json(body, str(error))
    except UnicodeDecodeError:
        problem = "the body is not UTF-8; encode it so"
    except RecursionError:
        problem = "the body's JSON is nested too deeply; flatten it"
    raise Refusal(Fault.JSON, problem)


def _why_not_json(body: Body, cause: str) -> str:
    # msgspec blames a lone surrogate on its escape, or near the end, on a body that was cut off.
    is_at_end = "truncated" in cause and _HIGH_SURROGATE.search(bytes(body[-12:]))
    if is_at_end or "surrogate" in cause or "end of hex escape" in cause:
        return (
            "a string in the body holds half of a surrogate pair, which is not a character; "
            "cut texts between characters, and decode them with their own encoding"
        )
    return f"the body is not valid JSON: {cause}"


def dump(reply: object) -> bytes:
    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


_decoder = cache(msgspec.json.Decoder)
