"""A real server on a thread of the test's own process, where its lanes can be watched and held."""

import socket
from contextlib import contextmanager
from threading import Thread

import httpx
import uvicorn

from crosslane.server.app import build
from crosslane.server.monitoring.logs import Log
from crosslane.server.service import Service
from crosslane.server.settings import Limits, Settings, Source
from tests.engine.watching import PATIENCE, until


class Inside:
    def __init__(self, service, address, http, connections):
        self.connections = connections
        self.service, self.address, self.http = service, address, http
        self.ended = []
        service.account = self.ended.append

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def stages(self):
        return [each.stage for each in [*self.service.running]]

    def until_running(self, count):
        until(lambda: self.stages() == ["running"] * count)

    def begin(self, path, body, length=None):
        """A connection that has sent this much of a request."""
        connection = socket.create_connection(self.address, PATIENCE)
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextmanager
def serving_inside(folders, **limits):
    """It fails if, at the end, some request still has a claim."""
    sources = tuple(Source(str(folder), name) for name, folder in folders.items())
    options = {"device": "cpu", "precision": "fp32", "threads": 1, "helpers": 1}
    service = Service(Settings(sources, limits=Limits(**limits), **options), Log())
    service.open(service.load())
    config = uvicorn.Config(build(service), lifespan="off", ws="none", log_config=None)
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        host, port = address = listener.getsockname()
        with httpx.Client(
            base_url=f"http://{host}:{port}", timeout=PATIENCE, trust_env=False
        ) as http:
            yield Inside(service, address, http, server.server_state.connections)
        until(lambda: not service.running)
        room = service.admission
        assert not any([room.arriving, *room.requests, *room.bytes, *room.tokens.values()])
    finally:
        server.should_exit = server.force_exit = True
        thread.join(PATIENCE)
        service.loaded.clerks.close()
