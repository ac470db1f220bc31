"""The ASGI app: which code answers each path."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import orjson
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from crosslane.server.apis import ENDPOINTS, Endpoint
from crosslane.server.apis.info import info
from crosslane.server.apis.openai import ModelList, model_card
from crosslane.server.batches.routes import OPERATIONS, Operation
from crosslane.server.exchange import Exchange
from crosslane.server.faults import Fault, Refusal
from crosslane.server.front import HEALTH_PATHS, PREFIXES, Front
from crosslane.server.generation.exchange import GenerationExchange
from crosslane.server.monitoring import page
from crosslane.server.openapi import describe
from crosslane.server.service import Service


def build(service: Service) -> ASGIApp:
    description = orjson.dumps(describe(service.settings))

    async def openapi(_service: Service, _request: Request) -> Response:
        return Response(description, media_type="application/json")

    views: dict[str, Callable[[Service, Request], Awaitable[Response]]] = {
        **dict.fromkeys(HEALTH_PATHS, _health),
        "/info": _info,
        "/v1/models": _models,
        "/v1/models/{name:path}": _model,
        "/metrics": _metrics,
        "/status": _status_page,
        "/status.json": _status,
        "/openapi.json": openapi,
    }
    routes = [
        Route(
            path,
            _Post(service, e, GenerationExchange if e.generates else Exchange),
            methods=["POST"],
        )
        for path, e in ENDPOINTS.items()
    ]
    routes += [Route(path, partial(view, service)) for path, view in views.items()]
    routes += [
        Route(each.path, partial(_batch_api, service, each), methods=[each.method])
        for each in OPERATIONS
    ]
    app: ASGIApp = Front(Router(routes, redirect_slashes=False), service)
    if origins := service.settings.cors_origins:
        app = CORSMiddleware(app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=["*"])
    return app


@dataclass(frozen=True)
class _Post:
    service: Service
    endpoint: Endpoint
    exchange: type[Exchange]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self.exchange(self.service, self.endpoint, scope, receive).serve(send)


async def _batch_api(service: Service, operation: Operation, request: Request) -> Response:
    return await operation.answer(service.batches(), request)


async def _health(service: Service, _request: Request) -> Response:
    """It needs no key, so the cause is left to the log and the status page."""
    if await service.ready().fleet.problem():
        raise Refusal(Fault.UNAVAILABLE, "a device has failed; see /status")
    return Response()


async def _info(service: Service, request: Request) -> Response:
    loaded = service.ready()
    model = loaded.catalog.choose_any(request.scope[PREFIXES].model)
    batch_tokens = loaded.fleet.batch_tokens(model.name)
    return _json(info(model, service.settings, batch_tokens, service.helpers))


async def _models(service: Service, _request: Request) -> Response:
    cards = [model_card(name, service.began) for name in service.ready().catalog.models]
    return _json(ModelList(object="list", data=cards))


async def _model(service: Service, request: Request) -> Response:
    catalog, name = service.ready().catalog, request.path_params["name"]
    if (model := catalog.find(name)) is None:
        raise catalog.unknown(name)
    return _json(model_card(model.name, service.began))


async def _metrics(service: Service, _request: Request) -> Response:
    body, kind = service.monitor.metrics()
    return Response(body, media_type=kind)


async def _status_page(_service: Service, _request: Request) -> Response:
    return Response(page.PAGE, headers=page.HEADERS)


async def _status(service: Service, request: Request) -> Response:
    try:
        since = float(request.query_params.get("since", 0))
    except ValueError:
        since = math.nan
    if not math.isfinite(since):
        raise Refusal(Fault.VALUE, "since must be a number")
    headers = {"cache-control": "no-store"}
    return Response(
        service.monitor.snapshot(since, service.running_batch),
        headers=headers,
        media_type="application/json",
    )


def _json(reply: object) -> Response:
    return Response(orjson.dumps(reply), media_type="application/json")
