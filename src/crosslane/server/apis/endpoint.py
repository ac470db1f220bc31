"""A route that takes JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import orjson

from crosslane.server.faults import Fault, Refusal
from crosslane.server.intake import Intake, Job

T = TypeVar("T")

Body = bytes | memoryview
Positive = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    requests: tuple[Any, ...]  # the shapes that it takes
    replies: tuple[Any, ...]
    prepare: Callable[[Intake, Body], Job]
    scores: bool = False  # it may rank documents for a query, which somebody waits for


def parse(body: Body, shape: type[T]) -> T:
    try:
        return _decoder(shape).decode(body)  # type: ignore[no-any-return, arg-type]
    except msgspec.ValidationError as error:
        raise Refusal(Fault.VALUE, f"{error}; see /openapi.json") from None
    except msgspec.DecodeError as error:
        problem = f"the body is not valid JSON: {error}"
    except UnicodeDecodeError:
        problem = "the body is not UTF-8; encode it so"
    except RecursionError:
        problem = "the body's JSON is nested too deeply"
    raise Refusal(Fault.JSON, problem)


def dump(reply: object) -> bytes:
    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


_decoder = cache(msgspec.json.Decoder)
