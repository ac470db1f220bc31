"""The routes of text-embeddings-inference that run a model."""

from binascii import b2a_base64
from collections.abc import Callable
from functools import partial
from typing import Literal, NotRequired, TypedDict

import numpy as np
from msgspec import Raw, Struct, field

from crosslane.engine.scores import best, sigmoid, softmax
from crosslane.errors import InputError
from crosslane.jobs.signatures import HEAD_BYTES, is_a_base64_image, starts_an_image
from crosslane.program import Floats, Ints
from crosslane.server.apis.endpoint import Body, Endpoint, Positive, dump, parse
from crosslane.server.images import count_images
from crosslane.server.intake import Inputs, Intake, Routed, Truncating, as_items
from crosslane.server.job import Job

_GLANCE = 512  # bytes of the inputs, which show whether they are images


class EmbedAllRequest(Truncating, kw_only=True):
    inputs: Inputs
    prompt_name: str | None = None


class EmbedRequest(EmbedAllRequest, kw_only=True):
    normalize: bool | None = None
    dimensions: Positive | None = None


class TeiRerankRequest(Truncating, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class PredictParameters(Struct, kw_only=True):
    """`huggingface_hub` sends these, and then expects a list of lists even for one text."""

    top_k: Positive | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(Truncating, kw_only=True):
    inputs: str | list[str | list[str]]
    raw_scores: bool = False
    parameters: PredictParameters | None = None


class Sentences(Struct):
    source_sentence: str
    sentences: list[str]


class SimilarityParameters(Truncating, kw_only=True):
    prompt_name: str | None = None


class SimilarityRequest(Routed, kw_only=True):
    inputs: Sentences
    parameters: SimilarityParameters | None = None


class _AnyRequest(Struct):
    model: str | None = None
    query: str | None = None
    parameters: dict[str, Raw] | None = None
    inputs: Raw = field(default_factory=Raw)


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class Prediction(TypedDict):
    score: float
    label: str


def _embed(intake: Intake, body: Body) -> Job:
    request = parse(body, EmbedRequest)
    model = intake.open(request, "embed", items=(items := as_items(request.inputs)))
    shape = model.vector_options(request.dimensions, request.normalize is not False)
    return intake.job(intake.inputs(items, request, request.prompt_name), dump, *shape)


def _embed_all(intake: Intake, body: Body) -> Job:
    request = parse(body, EmbedAllRequest)
    intake.open(request, "embed")
    width = intake.model.signature.token_width
    batch = intake.texts(as_items(request.inputs), request, request.prompt_name)
    return intake.job(batch, partial(_render_tokens, batch.offsets), width, by_token=True)


def _render_tokens(offsets: Ints, rows: Floats) -> bytes:
    return dump(np.split(rows, offsets[1:-1]))


def _rerank(intake: Intake, body: Body) -> Job:
    request = parse(body, TeiRerankRequest)
    intake.open(request, "rerank", scores=True)
    batch = intake.against(request.query, request.texts, request)
    texts = request.texts if request.return_text else None
    return intake.job(batch, partial(_render_ranks, request.raw_scores, texts), 1)


def _render_ranks(raw: bool, texts: list[str] | None, rows: Floats) -> bytes:
    logits = rows[:, 0]
    scores = (logits if raw else sigmoid(logits)).tolist()
    ranks = [Rank(index=index, score=scores[index]) for index in best(logits, len(rows)).tolist()]
    if texts is not None:
        for rank in ranks:
            rank["text"] = texts[rank["index"]]
    return dump(ranks)


def _predict(intake: Intake, body: Body) -> Job:
    request = parse(body, PredictRequest)
    inputs = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    texts = [item for item in inputs if isinstance(item, str)]
    lists = [item for item in inputs if isinstance(item, list)]
    pairs = [texts] if texts else lists
    items = texts or [text for pair in lists for text in pair]
    # `huggingface_hub` names no model, and sends an image that has options as a plain string.
    look = bool(intake.catalog.of_images) and any(map(is_a_base64_image, items[:1]))
    model = intake.open(request, "classify", items=items, prefers_images=look)
    if intake.has_images:
        if (texts and lists) or any(len(each) != 1 for each in lists):
            raise InputError("inputs must be an image, a list of images, or a list of lists of one")
    elif (texts and lists) or any(len(pair) > 2 for pair in pairs):
        raise InputError(
            'inputs must be a text, a pair such as ["a", "b"], or a list of lists that each hold '
            "a text or a pair"
        )
    given = request.parameters or PredictParameters()
    function = "none" if request.raw_scores else given.function_to_apply
    function = function or ("sigmoid" if model.has_independent_labels else "softmax")
    if intake.has_images:  # `huggingface_hub` expects a bare list for one image
        batch, nested = intake.inputs(items, request), not isinstance(request.inputs, str)
    else:
        batch, nested = intake.pairs(pairs, request), bool(lists) or request.parameters is not None
    render = partial(_render_predictions, model.labels, function, given.top_k, nested)
    return intake.job(batch, render, len(model.labels))


def _render_predictions(
    labels: tuple[str, ...], function: str, top_k: int | None, nested: bool, rows: Floats
) -> bytes:
    scores = rows if function == "none" else (sigmoid if function == "sigmoid" else softmax)(rows)
    orders = np.argsort(-rows, axis=1, kind="stable")[:, : min(top_k or len(labels), len(labels))]
    predictions = [
        [Prediction(score=row[label], label=labels[label]) for label in order]
        for row, order in zip(scores.tolist(), orders.tolist(), strict=True)
    ]
    return dump(predictions if nested else predictions[0])


def _similarity(intake: Intake, body: Body) -> Job:
    request = parse(body, SimilarityRequest)
    given, options = request.inputs, request.parameters or SimilarityParameters()
    items = [given.source_sentence, *given.sentences]
    width = intake.open(request, "embed", scores=True, items=items).width
    intake.count(len(given.sentences))
    batch = intake.inputs(items, options, options.prompt_name)
    return intake.job(batch, _render_cosines, width, normalize=True)


def _render_cosines(rows: Floats) -> bytes:
    return dump(np.einsum("ij,j->i", rows[1:], rows[0]))


def _by_shape(intake: Intake, body: Body) -> Job:
    if starts_an_image(bytes(body[:HEAD_BYTES])):  # as `huggingface_hub` sends one with no options
        body = b'{"inputs":"%s","parameters":{}}' % b2a_base64(body, newline=False)
        intake.is_file = True
    request = parse(body, _AnyRequest)
    prepare: Callable[[Intake, Body], Job]
    if request.query is not None:
        prepare = _rerank
    elif bytes(memoryview(request.inputs)[:1]) == b"{":
        prepare = _similarity
    else:
        catalog = intake.catalog
        model = catalog.find(intake.envelope.model or request.model)
        able = [each for each in catalog.encoders.values() if model in (None, each)]
        glance = bytes(memoryview(request.inputs)[:_GLANCE])
        images = request.parameters is not None and count_images([glance], 1) > 0
        able = [each for each in able if (each.name in catalog.of_images) == images] or able
        kinds = {bool(each.labels) for each in able}
        # If either could be meant: `huggingface_hub` sends parameters only to classify.
        classifies = request.parameters is not None if len(kinds) > 1 else any(kinds)
        prepare = _predict if classifies else _embed
    return prepare(intake, body)


_VECTORS = list[list[float]]
_RANKS, _COSINES = list[Rank], list[float]
_PREDICTIONS = list[Prediction], list[list[Prediction]]

ENDPOINTS = [
    Endpoint("/embed", "Embed texts, token ids or images", (EmbedRequest,), (_VECTORS,), _embed),
    Endpoint("/rerank", "Rank texts for a query", (TeiRerankRequest,), (_RANKS,), _rerank, True),
    Endpoint(
        "/predict", "Classify texts, pairs or images", (PredictRequest,), _PREDICTIONS, _predict
    ),
    Endpoint(
        "/similarity", "Cosines with one text", (SimilarityRequest,), (_COSINES,), _similarity, True
    ),
    Endpoint(
        "/embed_all", "A vector for each token", (EmbedAllRequest,), (list[_VECTORS],), _embed_all
    ),
    *(
        Endpoint(
            path,
            "The route that suits the model and the body",
            (EmbedRequest, TeiRerankRequest, PredictRequest, SimilarityRequest),
            (_VECTORS, _RANKS, _COSINES, *_PREDICTIONS),
            _by_shape,
        )
        for path in ("/", "/invocations")
    ),
]
