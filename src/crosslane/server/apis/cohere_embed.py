"""Cohere's embed, of texts or of images."""

from binascii import b2a_base64
from functools import partial
from typing import Any, Literal, NotRequired, TypedDict
from uuid import uuid4

import numpy as np
from msgspec import Struct

from crosslane.errors import InputError
from crosslane.program import Floats
from crosslane.server.apis.endpoint import Body, Endpoint, Positive, dump, parse
from crosslane.server.apis.unsupported import unsupported
from crosslane.server.images import Base64, Content
from crosslane.server.intake import Intake, Routed, Truncating
from crosslane.server.job import Job

_PROMPTS = {"search_query": "query", "search_document": "document"}
_CUTS = {
    None: Truncating(),
    "NONE": Truncating(truncate=False),
    "START": Truncating(truncate=True, truncation_direction="left"),
    "END": Truncating(truncate=True),
}


class ImageUrl(Struct):
    url: Base64


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl


class TextPart(Struct, tag="text"):
    text: str


class EmbedInput(Struct):
    content: list[ImagePart | TextPart]


class CohereEmbedRequest(Routed, kw_only=True):
    texts: list[str] | None = None
    images: list[Base64] | None = None
    inputs: list[EmbedInput] | None = None
    input_type: str | None = None
    embedding_types: (
        list[Literal["float", "base64", "binary", "ubinary", "int8", "uint8"]] | None
    ) = None
    output_dimension: Positive | None = None
    truncate: Literal["NONE", "START", "END"] | None = None


class CohereEmbeddings(TypedDict):
    id: str
    response_type: Literal["embeddings_floats", "embeddings_by_type"]
    embeddings: list[list[float]] | dict[str, list[list[float] | str]]
    texts: NotRequired[list[str]]
    meta: dict[str, Any]


def _embed(version: str, intake: Intake, body: Body) -> Job:
    request = parse(body, CohereEmbedRequest)
    types = [*dict.fromkeys(request.embedding_types or ["float"] * (version == "2"))]
    for type_ in {"int8", "uint8"}.intersection(types):
        raise unsupported("embedding_types", "ask for float, base64, binary or ubinary", type_)
    items = _items(request)
    model = intake.open(request, "embed", items=items)
    shape = model.vector_options(request.output_dimension, True)
    prompt = None if intake.has_images else _PROMPTS.get(request.input_type or "")
    batch = intake.inputs(items, _CUTS[request.truncate], prompt)
    tokens = {"input_tokens": batch.token_count}
    billed = {"images": len(items)} if intake.has_images else tokens
    meta = {"api_version": {"version": version}, "billed_units": billed, "tokens": tokens}
    return intake.job(batch, partial(_render, types, request.texts or [], meta), *shape)


def _items(request: CohereEmbedRequest) -> list[str | Content]:
    if sum(map(bool, (request.texts, request.images, request.inputs))) > 1:
        raise InputError("the request has more than one of texts, images and inputs; send one")
    items: list[str | Content] = [*(request.texts or ())]
    items += [Content(image=image) for image in request.images or ()]
    for index, each in enumerate(request.inputs or ()):
        match each.content:
            case [ImagePart(image_url)]:
                items.append(Content(image=image_url.url))
            case [TextPart(text)]:
                items.append(Content(text=text))
            case parts:
                raise InputError(
                    f"input {index} has {len(parts)} parts, and a vector is of one text or one "
                    "image; give each an input of its own"
                )
    return items


def _render(types: list[str], texts: list[str], meta: dict[str, Any], rows: Floats) -> bytes:
    """With no `types`, the older shape."""
    kind = "embeddings_by_type" if types else "embeddings_floats"
    vectors = {type_: _as_type(type_, rows) for type_ in types} or rows
    reply = {"id": str(uuid4()), "response_type": kind, "embeddings": vectors}
    return dump(reply | {"texts": texts, "meta": meta})


def _as_type(type_: str, rows: Floats) -> object:
    if type_ == "float":
        return rows
    if type_ == "base64":
        return [b2a_base64(row, newline=False).decode() for row in rows]
    signs = np.packbits(rows > 0, axis=1)
    return signs if type_ == "ubinary" else signs.astype(np.int16) - 128


ENDPOINTS = [
    Endpoint(
        f"/v{version}/embed",
        "Embed texts or images",
        (CohereEmbedRequest,),
        (CohereEmbeddings,),
        partial(_embed, version),
    )
    for version in "12"
]
