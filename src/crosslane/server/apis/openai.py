"""OpenAI's embeddings, and its list of models."""

from binascii import b2a_base64
from functools import partial
from typing import Literal, TypedDict

from crosslane.program import Floats
from crosslane.server.apis.endpoint import Body, Endpoint, Positive, dump, parse
from crosslane.server.intake import Contents, Intake, Truncating, as_items
from crosslane.server.job import Job


class EmbeddingsRequest(Truncating, kw_only=True):
    input: Contents
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embeddings(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingsUsage


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def model_card(name: str, created: int) -> ModelCard:
    return ModelCard(id=name, object="model", created=created, owned_by="crosslane")


def _embeddings(intake: Intake, body: Body) -> Job:
    request = parse(body, EmbeddingsRequest)
    model = intake.open(request, "embed", items=(items := as_items(request.input)))
    shape = model.vector_options(request.dimensions, request.normalize is not False)
    batch = intake.inputs(items, request, request.prompt_name)
    as_base64 = request.encoding_format == "base64"
    return intake.job(batch, partial(_render, model.name, batch.token_count, as_base64), *shape)


def _render(model: str, tokens: int, as_base64: bool, rows: Floats) -> bytes:
    vectors = [b2a_base64(row, newline=False).decode() for row in rows] if as_base64 else rows
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return dump({"object": "list", "data": data, "model": model, "usage": usage})


ENDPOINTS = [
    Endpoint(
        path, "Embed texts, token ids or images", (EmbeddingsRequest,), (Embeddings,), _embeddings
    )
    for path in ("/v1/embeddings", "/embeddings")
]
