"""Cohere's and Jina's rerank. They share a path, so one reply has the fields of both."""

from functools import partial
from typing import Any, NotRequired, TypedDict
from uuid import uuid4

import msgspec
import orjson

from crosslane.engine.scores import best, sigmoid
from crosslane.errors import TextError
from crosslane.program import Floats
from crosslane.server.apis.endpoint import Body, Endpoint, Positive, dump, parse
from crosslane.server.intake import Intake, Truncating
from crosslane.server.job import Job

# A document's other fields are only given back, so they stay as they came.
_Document = str | dict[str, msgspec.Raw]


class RerankRequest(Truncating, kw_only=True):
    query: str
    documents: list[_Document]
    top_n: Positive | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: Positive | None = None


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class RerankUsage(TypedDict):
    total_tokens: int


class Reranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    meta: dict[str, Any]
    usage: RerankUsage


def _rerank(version: str, intake: Intake, body: Body) -> Job:
    request = parse(body, RerankRequest)
    model = intake.open(request, "rerank", scores=True)
    documents, fields = request.documents, list(dict.fromkeys(request.rank_fields or ["text"]))
    intake.count(len(documents))
    texts = [_text_of(index, document, fields) for index, document in enumerate(documents)]
    batch = intake.against(request.query, texts, request, request.max_tokens_per_doc)
    echoes = list(map(_echo, documents)) if request.return_documents else None
    top_n = request.top_n or len(texts)
    return intake.job(
        batch, partial(_render, version, model.name, batch.token_count, top_n, echoes), 1
    )


def _text_of(index: int, document: _Document, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    values = []
    for field in fields:
        try:
            values.append(msgspec.json.decode(document[field], type=str))
        except (KeyError, msgspec.DecodeError, UnicodeDecodeError):
            raise TextError(
                index, f"has no string in its field {field!r}; add it, or change rank_fields"
            ) from None
    if len(fields) == 1:
        return values[0]
    return "\n".join(f"{field}: {value}" for field, value in zip(fields, values, strict=True))


def _echo(document: _Document) -> bytes:
    echo = msgspec.json.encode({"text": document} if isinstance(document, str) else document)
    return echo.decode(errors="replace").encode()  # nothing has checked a raw field's bytes


def _render(
    version: str, model: str, tokens: int, top_n: int, echoes: list[bytes] | None, rows: Floats
) -> bytes:
    order = best(rows[:, 0], top_n)  # by logits, which do not tie at 1
    results: list[dict[str, object]] = []
    for index, score in zip(order.tolist(), sigmoid(rows[order, 0]).tolist(), strict=True):
        results.append({"index": index, "relevance_score": score})
        if echoes is not None:
            results[-1]["document"] = orjson.Fragment(echoes[index])
    meta = {"api_version": {"version": version}, "tokens": {"input_tokens": tokens}}
    usage = {"total_tokens": tokens}
    return dump(
        {"id": str(uuid4()), "model": model, "results": results, "meta": meta, "usage": usage}
    )


ENDPOINTS = [
    Endpoint(
        f"/v{version}/rerank",
        "Rank documents for a query",
        (RerankRequest,),
        (Reranking,),
        partial(_rerank, version),
        scores=True,
    )
    for version in "12"
]
