"""Why a request gets no result, and how each API says so."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypedDict

from crosslane.errors import CrosslaneError, InputError, NumericalError, OverloadError

_LONGEST_MESSAGE = 500  # characters. It may quote a request.


class _Wire(NamedTuple):
    code: str
    status: int
    tei_status: int
    tei_type: str


class Fault(_Wire, Enum):
    JSON = "invalid_json", 400, 400, "Validation"
    VALUE = "invalid_value", 400, 422, "Validation"
    EMPTY = "empty_input", 400, 400, "Empty"
    UNSUPPORTED = "unsupported_parameter", 400, 422, "Validation"
    CONTEXT = "context_length_exceeded", 400, 422, "Validation"
    WRONG_MODEL = "wrong_model", 400, 424, "Backend"
    KEY = "invalid_api_key", 401, 401, "Validation"
    NO_MODEL = "model_not_found", 404, 404, "Validation"
    NO_ROUTE = "route_not_found", 404, 404, "Validation"
    NO_OBJECT = "not_found", 404, 404, "Validation"
    METHOD = "method_not_allowed", 405, 405, "Validation"
    SLOW = "request_timeout", 408, 408, "Validation"
    SIZE = "request_too_large", 413, 413, "Validation"
    NOT_FINITE = "not_finite", 422, 424, "Backend"
    FULL = "overloaded", 429, 429, "Overloaded"
    LEFT = "client_left", 499, 499, "Validation"
    BUG = "internal_error", 500, 500, "Backend"
    UNAVAILABLE = "unavailable", 503, 503, "Unhealthy"


class Refusal(CrosslaneError):
    def __init__(self, fault: Fault, message: str, param: str | None = None) -> None:
        if len(message) > _LONGEST_MESSAGE:  # its end has the way out
            half = _LONGEST_MESSAGE // 2 - 2
            message = f"{message[:half]}...{message[-half:]}"
        super().__init__(fault, message)
        self.fault, self.message, self.param = fault, message, param


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case NumericalError():
            return Refusal(Fault.NOT_FINITE, str(error))
        case InputError():
            return Refusal(Fault.VALUE, str(error))
        case OverloadError():
            return Refusal(Fault.FULL, str(error))
        case CrosslaneError():  # a device, a helper process or the store
            return Refusal(Fault.UNAVAILABLE, str(error))
    return Refusal(Fault.BUG, "the server failed; its log has the cause, under this request's id")


class OpenAiProblem(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class OpenAiError(TypedDict):
    error: OpenAiProblem


class RerankError(TypedDict):
    id: str
    message: str  # Cohere's
    detail: str  # Jina's


class TeiError(TypedDict):
    error: str
    error_type: str


def _openai(refusal: Refusal, _id: str) -> tuple[int, OpenAiError]:
    code, status = refusal.fault.code, refusal.fault.status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    kind = "server_error" if status >= 500 else kind
    return status, {
        "error": OpenAiProblem(message=refusal.message, type=kind, param=refusal.param, code=code)
    }


def _cohere(refusal: Refusal, id_: str) -> tuple[int, RerankError]:
    return refusal.fault.status, {"id": id_, "message": refusal.message, "detail": refusal.message}


def _tei(refusal: Refusal, _id: str) -> tuple[int, TeiError]:
    fault = refusal.fault
    return fault.tei_status, {"error": refusal.message, "error_type": fault.tei_type}


@dataclass(frozen=True)
class Dialect:
    name: str
    shape: type
    error: Callable[[Refusal, str], tuple[int, Any]]  # given the request's id


OPENAI = Dialect("OpenAI", OpenAiError, _openai)
COHERE = Dialect("Cohere and Jina", RerankError, _cohere)
TEI = Dialect("TEI", TeiError, _tei)


def dialect_of(path: str) -> Dialect:
    """The path still starts with /models/NAME if no model has that name."""
    if path.endswith(("/v1/rerank", "/v2/rerank", "/v1/embed", "/v2/embed")):
        return COHERE
    return OPENAI if "/v1/" in path or path.endswith("/embeddings") else TEI
