"""The OpenAPI description, made from the same types that parse the requests."""

from typing import Any

from msgspec.json import schema_components

from crosslane import __version__
from crosslane.server.apis import ENDPOINTS
from crosslane.server.apis.info import Info
from crosslane.server.apis.openai import ModelCard, ModelList
from crosslane.server.faults import COHERE, OPENAI, TEI, dialect_of
from crosslane.server.front import HEALTH_PATHS

_Json = dict[str, Any]

# Each has a summary, and a shape or else a media type.
_VIEWS: dict[str, tuple[str, object]] = {
    **dict.fromkeys(HEALTH_PATHS, ("Whether the models are warm and every device works", None)),
    "/info": ("A model and the server's limits", Info),
    "/v1/models": ("The served models", ModelList),
    "/v1/models/{name}": ("One served model", ModelCard),
    "/metrics": ("Metrics for Prometheus", "text/plain"),
    "/status": ("The status page", "text/html"),
}
_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
_ABOUT = (
    "Every route also stands under /offline, where its work yields to all other requests, and "
    "under /models/NAME, which chooses the model. An integer `priority` in a body says the same: "
    "0 is online, and more is offline."
)


def describe(guarded: bool) -> _Json:
    shapes = [
        *(shape for each in ENDPOINTS.values() for shape in (*each.requests, *each.replies)),
        *(dialect.shape for dialect in (OPENAI, COHERE, TEI)),
        *(Info, ModelList, ModelCard),
    ]
    found, components = schema_components(shapes, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(shapes, found, strict=True))

    def content(*shapes: Any) -> _Json:
        options = [schemas[shape] for shape in shapes]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        return {"content": {"application/json": {"schema": schema}}}

    def operation(path: str, summary: str, result: _Json) -> _Json:
        dialect = dialect_of(path)
        responses = {
            "200": {"description": "The result", **result},
            "4XX": {"description": "It is refused", **content(dialect.shape)},
            "503": {"description": "Loading, or no device works", **content(dialect.shape)},
        }
        return {"summary": summary, "tags": [dialect.name], "responses": responses}

    paths: dict[str, _Json] = {}
    for path, endpoint in ENDPOINTS.items():
        post = operation(path, endpoint.summary, content(*endpoint.replies))
        post["requestBody"] = {"required": True, **content(*endpoint.requests)}
        paths[path] = {"post": post}
    for path, (summary, shape) in _VIEWS.items():
        result = {"content": {shape: {}}} if isinstance(shape, str) else shape and content(shape)
        get = paths.setdefault(path, {})["get"] = operation(path, summary, result or {})  # type: ignore[arg-type]
        if path in HEALTH_PATHS:
            get["security"] = []
        if "{name}" in path:
            get["parameters"] = [_NAME]
    return {
        "openapi": "3.1.0",
        "info": {"title": "crosslane", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "security": [{"key": []}] if guarded else [],
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
