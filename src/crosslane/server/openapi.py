"""The OpenAPI description, made from the same types that parse the requests."""

import re
from typing import Any

from msgspec.json import schema_components

from crosslane import __version__
from crosslane.server.apis import ENDPOINTS
from crosslane.server.apis.info import Info
from crosslane.server.apis.openai import ModelCard, ModelList
from crosslane.server.batches.objects import BatchRequest
from crosslane.server.batches.routes import OPERATIONS
from crosslane.server.faults import COHERE, OPENAI, TEI, dialect_of
from crosslane.server.front import HEALTH_PATHS
from crosslane.server.settings import Settings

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
_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "minimum": 1}
_FORM = {
    "file": _TEXT | {"format": "binary"},
    "purpose": {"enum": ["batch"]},
    "expires_after[seconds]": _COUNT,
}
_UPLOAD = {
    "multipart/form-data": {
        "schema": {"type": "object", "properties": _FORM, "required": ["file", "purpose"]}
    }
}
_LISTING: dict[str, _Json] = {
    "/v1/files": {
        "after": _TEXT,
        "limit": _COUNT,
        "order": {"enum": ["asc", "desc"]},
        "purpose": _TEXT,
    },
    "/v1/batches": {"after": _TEXT, "limit": _COUNT},
}
_ABOUT = (
    "Every route also stands under /offline, where its work yields to all other requests, and "
    "under /models/NAME, which chooses the model. An integer `priority` in a body says the same: "
    "0 is online, and more is offline."
)


def describe(settings: Settings) -> _Json:
    stored = OPERATIONS if settings.data_dir else []
    shapes = [
        *(each.reply for each in stored if not isinstance(each.reply, str)),
        *(shape for each in ENDPOINTS.values() for shape in (*each.requests, *each.replies)),
        *(dialect.shape for dialect in (OPENAI, COHERE, TEI)),
        *(Info, ModelList, ModelCard, BatchRequest),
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
        if endpoint.generates:
            post["responses"]["200"]["content"]["text/event-stream"] = {}
        paths[path] = {"post": post}
    views = [("GET", path, *view) for path, view in _VIEWS.items()] + [each[:4] for each in stored]
    for method, path, summary, shape in views:
        result = (
            {"content": {shape: {}}} if isinstance(shape, str) else content(shape) if shape else {}
        )
        view = paths.setdefault(path, {})[method.lower()] = operation(path, summary, result)
        if path in HEALTH_PATHS:
            view["security"] = []
        for name in re.findall(r"{(\w+)}", path):
            view["parameters"] = [{"name": name, "in": "path", "required": True, "schema": _TEXT}]
    if stored:
        paths["/v1/batches"]["post"]["requestBody"] = {"required": True, **content(BatchRequest)}
        paths["/v1/files"]["post"]["requestBody"] = {"required": True, "content": _UPLOAD}
        for path, names in _LISTING.items():
            paths[path]["get"]["parameters"] = [
                {"name": name, "in": "query", "schema": schema} for name, schema in names.items()
            ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "crosslane", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "security": [{"key": []}] if settings.api_key else [],
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
