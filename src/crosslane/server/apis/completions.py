"""OpenAI's completions and chat completions."""

import time
from collections.abc import Sequence
from secrets import token_hex
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from crosslane.engine.generation.chat import ContextError
from crosslane.engine.generation.options import MAX_LOGPROBS, MAX_STOPS, Options
from crosslane.errors import CheckpointError, InputError
from crosslane.program import Ints
from crosslane.server.apis import unsupported as u
from crosslane.server.apis.endpoint import Body, Endpoint, parse
from crosslane.server.faults import Fault, Refusal
from crosslane.server.generation.forms import Form
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.generation.order import Order
from crosslane.server.generation.shapes import ChatCompletion, Completion
from crosslane.server.intake import (
    MAX_NUMBERS,
    MAX_TOKENS,
    Inputs,
    Intake,
    Routed,
    as_items,
    too_large,
)
from crosslane.server.job import Job

MAX_CHOICES = 128  # in one request: its prompts, times n
MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 2**16, 64
_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is the rest of the context.

_Tokens = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Rivals = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchema(Struct):
    """The schema is always kept to, whatever `strict` says."""

    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _Sampled(Routed, kw_only=True):
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # 0 and -1 keep every token
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOPS)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Labels, which ask nothing of the reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None


class CompletionRequest(_Sampled, kw_only=True):
    """A field that is not listed is refused, unless its value asks for nothing."""

    prompt: Inputs
    logprobs: _Rivals | None = None


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class ChatRequest(_Sampled, kw_only=True):
    """A field that is not listed is refused, unless its value asks for nothing."""

    messages: list[Message]
    logprobs: bool | None = None
    top_logprobs: _Rivals | None = None


_Request = TypeVar("_Request", CompletionRequest, ChatRequest)


def _complete(intake: Intake, body: Body) -> Job:
    request = _read(body, CompletionRequest)
    model = intake.open_generator(request)
    prompts = as_items(request.prompt)
    intake.count(len(prompts), sum(len(each) for each in prompts if isinstance(each, str)))
    return _job(intake, model, request, prompts, request.logprobs)


def _chat(intake: Intake, body: Body) -> Job:
    request = _read(body, ChatRequest)
    model = intake.open_generator(request)
    if request.top_logprobs and not request.logprobs:
        raise Refusal(Fault.VALUE, "top_logprobs needs logprobs; set it to true", "top_logprobs")
    messages = [{"role": each.role, "content": each.text} for each in request.messages]
    intake.count(1, sum(len(each["content"]) for each in messages))
    rivals = (request.top_logprobs or 0) if request.logprobs else None
    return _job(intake, model, request, [messages], rivals)


def _read(body: Body, shape: type[_Request]) -> _Request:
    """What is not supported is named first, since it may be why the rest has the wrong shape."""
    given = parse(body, dict[str, Any])
    u.screen(given, shape, "", u.OF_A_REQUEST)
    u.screen(given.get("stream_options"), StreamOptions, "stream_options.", u.OF_A_STREAM)
    if isinstance(format_ := given.get("response_format"), dict):
        u.screen(format_, ResponseFormat, "response_format.")
        u.screen(format_.get("json_schema"), JsonSchema, "response_format.json_schema.")
    if isinstance(messages := given.get("messages"), list):
        for index, message in enumerate(messages):
            if isinstance(message, dict):
                _screen_message(message, f"messages[{index}].")
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        param = str(error).rpartition(" - at `$.")
        raise Refusal(
            Fault.VALUE, f"{error}; see /openapi.json", param[2][:-1] if param[1] else None
        ) from None


def _screen_message(message: dict[str, Any], at: str) -> None:
    if (role := message.get("role")) in ("tool", "function"):
        raise u.unsupported(f"{at}role", "there are no tools, so send it as the user's", role)
    message.pop("parsed", None)  # a copy of the content, which the client's `parse` adds
    u.screen(message, Message, at, u.OF_A_MESSAGE)
    parts = message.get("content")
    for index, part in enumerate(parts if isinstance(parts, list) else ()):
        if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind != "text":
            raise u.unsupported(f"{at}content[{index}].type", "send only text", kind)
        u.screen(part, TextPart, f"{at}content[{index}].")


def _job(
    intake: Intake,
    model: GeneratorInterface,
    request: _Sampled,
    prompts: Sequence[object],
    rivals: int | None,
) -> Job:
    is_chat, n = isinstance(request, ChatRequest), request.n or 1
    if len(prompts) * n > MAX_CHOICES:
        raise too_large(len(prompts) * n, MAX_CHOICES, "choices (its prompts, times n)")
    options = _options(request, None if is_chat else _COMPLETION_TOKENS, rivals)
    order = Order(_tokenized(model, prompts, "messages" if is_chat else "prompt"), options, n)
    rooms = (model.max_length - len(prompt) for prompt in order.prompts)
    most = n * sum(min(room, options.max_tokens or room) for room in rooms)
    if (numbers := most * (1 + (rivals or 0))) > MAX_NUMBERS:
        raise too_large(numbers, MAX_NUMBERS, "tokens and logprobs in its longest reply")
    form = Form(
        id=("chatcmpl-" if is_chat else "cmpl-") + token_hex(12),
        created=int(time.time()),
        model=model.name,
        is_chat=is_chat,
        has_logprobs=rivals is not None,
        prompt_tokens=order.prompt_tokens,
        is_streamed=bool(request.stream),
        streams_usage=bool(request.stream_options and request.stream_options.include_usage),
    )
    return intake.ordered(model.name, order, form)


def _tokenized(model: GeneratorInterface, prompts: Sequence[object], param: str) -> list[Ints]:
    found, tokens = [], 0
    for index, prompt in enumerate(prompts):
        try:
            found.append(np.array(model.prompter.ids(prompt), np.int32))
        except (InputError, CheckpointError) as error:  # the latter is a template that is broken
            fault = Fault.CONTEXT if isinstance(error, ContextError) else Fault.VALUE
            which = f"prompt {index}: " if len(prompts) > 1 else ""
            raise Refusal(fault if prompt else Fault.EMPTY, f"{which}{error}", param) from None
        if (tokens := tokens + len(found[-1])) > MAX_TOKENS:
            raise too_large(tokens, MAX_TOKENS, "tokens or more")
    return found


def _options(request: _Sampled, max_tokens: int | None, rivals: int | None) -> Options:
    bounds = filter(None, (request.max_tokens, request.max_completion_tokens))
    return Options.checked(
        max_tokens=min(bounds, default=max_tokens),
        temperature=1.0 if request.temperature is None else request.temperature,
        top_k=max(request.top_k or 0, 0) or None,
        top_p=1.0 if request.top_p is None else request.top_p,
        repetition_penalty=request.repetition_penalty or 1.0,
        presence_penalty=request.presence_penalty or 0.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        seed=request.seed,
        stop=request.stop or (),
        logprobs=rivals,
        json_schema=_schema(request.response_format or ResponseFormat("text")),
    )


def _schema(format_: ResponseFormat) -> dict[str, Any] | None:
    def refusal(problem: str) -> Refusal:
        return Refusal(Fault.VALUE, f"response_format {problem}", "response_format")

    if format_.type != "json_schema":
        if format_.json_schema is not None:
            raise refusal("has a json_schema; set its type to json_schema, or leave that out")
        return None if format_.type == "text" else {"type": "object"}
    if format_.json_schema is None or (schema := format_.json_schema.schema) is None:
        raise refusal("has no json_schema.schema; add one, or use the type json_object")
    if _is_deeper(schema, MAX_SCHEMA_DEPTH):
        raise refusal(f"has a schema of over {MAX_SCHEMA_DEPTH} levels; flatten it with $defs")
    if (size := len(msgspec.json.encode(schema))) > MAX_SCHEMA_BYTES:
        raise refusal(
            f"has a schema of {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}; leave out its "
            "descriptions, or simplify it"
        )
    return schema


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(part, levels - 1) for part in parts)


ENDPOINTS = [
    Endpoint(path, summary, (request,), (reply,), prepare, scores=True, generates=True)
    for path, summary, request, reply, prepare in (
        ("/v1/chat/completions", "Answer a chat", ChatRequest, ChatCompletion, _chat),
        ("/v1/completions", "Go on from texts or ids", CompletionRequest, Completion, _complete),
    )
]
