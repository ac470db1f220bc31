"""Requests to one model of a server, repeated while it is busy or away."""

import logging
import time
from threading import Event
from urllib.parse import quote

import orjson
import urllib3
from urllib3 import BaseHTTPResponse

from crosslane.errors import CrosslaneError, InputError

PATIENCE = 120.0  # seconds for which a server may be away

_AWAY = (408, 502, 503, 504)
_TIMEOUT = urllib3.Timeout(connect=10, read=900)  # offline work may wait long for its turn
_log = logging.getLogger(__name__)


class ServerError(CrosslaneError):
    """A server cannot be reached, or will not do the work."""


class Client:
    def __init__(self, url: str, model: str, key: str | None, connections: int) -> None:
        self.url = _checked(url)
        name = quote(model, safe="", errors="surrogateescape")
        self._base = f"{self.url}/offline/models/{name}"
        headers = {"content-type": "application/json"}
        if key:
            if not key.isprintable():
                raise InputError("CROSSLANE_API_KEY holds a control character; set it again")
            headers["authorization"] = f"Bearer {key.encode().decode('latin-1')}"
        self._pool = urllib3.PoolManager(
            headers=headers, maxsize=connections, retries=False, timeout=_TIMEOUT
        )
        self._closed = Event()
        self._has_answered = False
        self._warned = -PATIENCE

    def ask(self, route: str, body: bytes | None = None) -> BaseHTTPResponse:
        """Embedding changes nothing, so any request is safe to repeat."""
        give_up, pause = None, 0.1
        while True:
            try:
                method = "GET" if body is None else "POST"
                reply = self._pool.request(method, self._base + route, body=body, redirect=False)
            except urllib3.exceptions.HTTPError as error:
                trouble, wait = _cause(error), pause
                if not self._has_answered:  # a mistyped address should not take minutes
                    raise ServerError(
                        f"cannot reach the server {self.url} ({trouble}); check --server, or "
                        "start it with crosslane serve"
                    ) from error
            else:
                self._has_answered = True
                if reply.status != 429 and reply.status not in _AWAY:
                    return reply
                trouble = "" if reply.status == 429 else message_of(reply)
                asked = reply.headers.get("retry-after", "")
                wait = min(int(asked), 3600) if asked.isdecimal() else pause
            # A full queue is no fault: it is what offline work is meant to wait for.
            give_up = self._bear(trouble, give_up) if trouble else None
            if self._closed.wait(wait):
                raise ServerError("the job has ended")
            pause = min(2 * pause, 2)

    def refusal(self, reply: BaseHTTPResponse) -> ServerError:
        if reply.status == 401:
            return ServerError(
                f"the server {self.url} wants an API key, and got none or a wrong one; "
                "set CROSSLANE_API_KEY"
            )
        return ServerError(f"the server {self.url} refused the work: {message_of(reply)}")

    def close(self) -> None:
        self._closed.set()
        self._pool.clear()

    def _bear(self, trouble: str, give_up: float | None) -> float:
        now = time.monotonic()
        if give_up is not None and now >= give_up:
            raise ServerError(
                f"the server {self.url} has been away for {PATIENCE:.0f} s ({trouble}); "
                "start it, and run the command again"
            )
        if now - self._warned >= PATIENCE and not self._closed.is_set():
            self._warned = now
            _log.warning(f"the server {self.url} is away ({trouble}); waiting for it")
        return now + PATIENCE if give_up is None else give_up


def message_of(reply: BaseHTTPResponse) -> str:
    """In OpenAI's shape or TEI's. A proxy's has neither."""
    try:
        error = orjson.loads(reply.data)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, TypeError):
        return f"HTTP status {reply.status}"


def _checked(url: str) -> str:
    try:
        parts = urllib3.util.parse_url(url)
    except ValueError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host or parts.query or parts.fragment:
        raise InputError("--server is not a server's URL; give one such as http://127.0.0.1:3000")
    if parts.auth:
        raise InputError("--server holds a user or a password; put the key in CROSSLANE_API_KEY")
    return url.rstrip("/").removesuffix("/v1").removesuffix("/offline")


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
