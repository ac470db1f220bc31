"""A server's life: bind, load, serve, drain."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from ipaddress import ip_address
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
from threading import Thread

import uvicorn
import uvloop

from crosslane import __version__
from crosslane.errors import InputError
from crosslane.server.app import build
from crosslane.server.batches.keeper import Keeper
from crosslane.server.connections import Sweeper
from crosslane.server.monitoring.logs import Log
from crosslane.server.service import Loaded, Service
from crosslane.server.settings import Settings

_KEEP_ALIVE = 75  # seconds: longer than proxies and clients keep a connection, so they close first
_QUIET, _SWEEP_EVERY = 80, 10  # seconds
_BACKLOG = 4096
_LAST_WORDS = 2  # seconds, in which interrupted requests are told so
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(settings: Settings) -> None:
    """Returns once a signal has stopped it."""
    with suppress(OSError, ValueError):  # each connection is a file
        setrlimit(RLIMIT_NOFILE, (getrlimit(RLIMIT_NOFILE)[1],) * 2)
    with (
        closing(Keeper(settings.data_dir)) if settings.data_dir else nullcontext() as keeper,
        _bind(settings.host, settings.port) as listener,
        Log() as log,
    ):
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.event("listening", url=url, version=__version__, pid=os.getpid())
        for notice in settings.notices:
            log.event("notice", "warning", message=notice)
        if settings.api_key is None and not ip_address(host).is_loopback:
            log.event(
                "notice", "warning", message=f"anyone who can reach {url} can use it; set --api-key"
            )
        was_loading = uvloop.run(_run(Service(settings, log, keeper), listener, url))
        log.event("stopped")
    if was_loading:  # nothing can interrupt that thread, and it may be inside the GPU's driver
        os._exit(0)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = os.strerror(n) if (n := getattr(error, "errno", 0) or 0) > 0 else error
        raise InputError(
            f"cannot listen on {host}, port {port}: {cause}; choose another --host or --port"
        ) from None


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Its own would raise the signal again at the end, and so exit with an error."""
        yield


async def _run(service: Service, listener: socket.socket, url: str) -> bool:
    """Returns whether the models are still loading."""
    loop, settings, log = asyncio.get_running_loop(), service.settings, service.log
    config = uvicorn.Config(
        build(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=int(settings.drain) + 1 + _LAST_WORDS,
    )
    server = _Uvicorn(config)
    service.tasks = server.server_state.tasks

    def drain() -> None:
        """A second signal ends the wait."""
        loop.call_later(0 if server.should_exit else settings.drain, service.interrupt_all)
        if not server.should_exit:
            log.event("draining", requests=len(service.running))
        server.should_exit = True

    def open_(loading: asyncio.Future[Loaded]) -> None:
        if loading.exception() is not None:
            server.should_exit = True
        elif not server.should_exit:
            service.open(loading.result())
            gc.freeze()  # a full collection of PyTorch's objects would stop queries for 0.1 s
            log.event("ready", url=url, models=[source.name for source in settings.sources])

    def tick() -> None:
        loop.call_later(1, tick)
        service.tick()

    def sweep(sweeper: Sweeper) -> None:
        loop.call_later(_SWEEP_EVERY, sweep, sweeper)
        sweeper.sweep(server.server_state.connections, loop.time())

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            loop.add_signal_handler(number, drain)
    loading = asyncio.wrap_future(_load_aside(service))
    loading.add_done_callback(open_)
    tick()
    sweep(Sweeper(_QUIET))
    await server.serve([listener])
    if service.runner is not None:
        await service.runner.close()
    if loading.done():
        loading.result().clerks.close()
    return not loading.done()


def _load_aside(service: Service) -> Future[Loaded]:
    loaded: Future[Loaded] = Future()

    def load() -> None:
        try:
            loaded.set_result(service.load())
        except Exception as error:
            loaded.set_exception(error)

    Thread(target=load, name="crosslane loading", daemon=True).start()
    return loaded
