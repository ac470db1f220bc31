"""What comes before any route: the URL's prefixes, the key, and errors in the right API's shape."""

from base64 import b64decode
from hashlib import sha256
from hmac import compare_digest
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from crosslane.errors import CrosslaneError
from crosslane.server import replies
from crosslane.server.catalog import spellings
from crosslane.server.faults import Fault, Refusal, as_refusal, dialect_of
from crosslane.server.record import Record
from crosslane.server.service import Service

PREFIXES = "crosslane.prefixes"  # their key in an ASGI scope
HEALTH_PATHS = ("/health", "/ping", "/")


class Prefixes(NamedTuple):
    offline: bool
    model: str | None


_NONE = Prefixes(False, None)


class Front:
    def __init__(self, router: ASGIApp, service: Service) -> None:
        self._router, self._service = router, service
        settings = service.settings
        names = spellings(source.name for source in settings.sources)
        self._names = sorted(names.items(), key=lambda pair: -len(pair[0]))
        key = settings.api_key
        self._key = None if key is None else sha256(key.encode(errors="surrogateescape")).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, prefixes = scope["path"], _NONE
        if path.startswith(("/offline", "/models/")):
            path, prefixes = self._strip(path)
        scope["path"], scope[PREFIXES] = path.removesuffix("/") or "/", prefixes
        scope["app"] = self  # so that the router raises its errors
        is_get, headers = scope["method"] in ("GET", "HEAD"), []
        try:
            # Under /models, the answer would tell anyone which names are served.
            is_open = is_get and prefixes.model is None and scope["path"] in HEALTH_PATHS
            if self._key is not None and not is_open:
                self._check_key(scope, is_get)
            await self._router(scope, receive, send)
            return
        except CrosslaneError as error:
            refusal = Refusal((why := as_refusal(error)).fault, why.message)
        except HTTPException as error:
            refusal = self._lost(error.status_code, scope["path"])
            headers = [(k.lower().encode(), v.encode()) for k, v in (error.headers or {}).items()]
        if refusal.fault is Fault.KEY:
            challenge = b'Basic realm="crosslane", charset="UTF-8"' if is_get else b"Bearer"
            headers.append((b"www-authenticate", challenge))
        id_ = replies.new_id()
        status, more, body = replies.refusal_reply(refusal, dialect_of(scope["path"]), id_)
        await send(replies.start(status, id_, len(body), headers + more))
        await send({"type": "http.response.body", "body": body})
        if not is_get:  # its path may be a user's text
            record = Record(id_, "other", 0.0, prefixes.offline)
            record.status, record.fault = status, refusal.fault.code
            self._service.account(record)

    def _strip(self, path: str) -> tuple[str, Prefixes]:
        """They may come in either order."""
        path, offline = _without(path, "/offline")
        for spelling, name in self._names:
            rest, found = _without(path, f"/models/{spelling}")
            if found:
                rest, later = _without(rest, "/offline")
                return rest, Prefixes(offline or later, name)
        return path, Prefixes(offline, None)

    def _check_key(self, scope: Scope, is_get: bool) -> None:
        """A browser resends Basic credentials for any site, so POST does not take them."""
        assert self._key is not None
        given = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, key = given.partition(b" ")
        if scheme.lower() == b"basic" and is_get:
            try:
                key = b64decode(key).partition(b":")[2]
            except ValueError:
                key = b""
        elif scheme.lower() != b"bearer":
            key = b""
        # Digests, so that not even the key's length shows.
        if not compare_digest(sha256(key.lstrip(b" ")).digest(), self._key):
            raise Refusal(
                Fault.KEY, "the API key is missing or wrong; send Authorization: Bearer KEY"
            )

    def _lost(self, status: int, path: str) -> Refusal:
        if status == 405:
            return Refusal(Fault.METHOD, "this route does not take that method; see /openapi.json")
        if path.startswith("/models/"):
            served = ", ".join(source.name for source in self._service.settings.sources)
            return Refusal(Fault.NO_MODEL, f"there is no such model here; use {served}")
        return Refusal(Fault.NO_ROUTE, "there is no such route; see /openapi.json")


def _without(path: str, prefix: str) -> tuple[str, bool]:
    found = path == prefix or path.startswith(prefix + "/")
    return path.removeprefix(prefix) if found else path, found
