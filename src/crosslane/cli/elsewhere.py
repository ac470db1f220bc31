"""Embedding on a server or on Ray, and the options that cannot go with each."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager

from crosslane.cli.job import Ends, from_shell
from crosslane.cli.loading import Loader
from crosslane.cli.terminal import say
from crosslane.cli.wording import listed
from crosslane.errors import InputError
from crosslane.jobs.tasks import Embed, EmbedChunks
from crosslane.jobs.workers import Worker


def run_on_ray(
    address: str, server: str | None, task: Embed | EmbedChunks, loader: Loader, ends: Ends
) -> None:
    given = {
        "--server": server is not None,
        "--text": bool(ends.texts),
        "--rejects": ends.rejects is not None,
        "--restart": ends.restart,
        "--trace": ends.trace is not None,
    }
    _refuse(given, "--ray")
    from crosslane.cli.on_ray import run  # Ray is an extra

    run(address, task, loader, ends.input, ends.reading, ends.output)


def on_server(
    url: str, task: Embed | EmbedChunks, loader: Loader, trace: str | None
) -> AbstractContextManager[Worker]:
    if isinstance(task, EmbedChunks):
        raise InputError(
            "--long-text split cannot be used with --server, which does not split texts; "
            "leave one out"
        )
    given = {
        "--device": loader.device != "auto",
        "--precision": loader.precision != "auto",
        "--threads": loader.threads is not None,
        "--revision": loader.revision is not None,
        "--plan": loader.plan != "auto",
        "--gpu-memory": loader.gpu_memory is not None,
        "--quantize": loader.quantize is not None,
        "--trace": trace is not None,
    }
    _refuse(given, "--server, as the server loads and runs the model")
    return _connecting(url, loader.name, task)


@contextmanager
def _connecting(url: str, model: str, task: Embed) -> Iterator[Worker]:
    from crosslane.jobs.remote.worker import Remote  # a local job needs no HTTP client

    key = from_shell(os.environ.get("CROSSLANE_API_KEY", ""), "CROSSLANE_API_KEY")
    with closing(Remote(url, model, key, task)) as worker:
        if worker.overrides:
            say(f"warning: the server's {listed(worker.overrides)} may change these vectors")
        yield worker


def _refuse(given: Mapping[str, bool], beside: str) -> None:
    if flags := [flag for flag, is_given in given.items() if is_given]:
        them = "it" if len(flags) == 1 else "them"
        raise InputError(f"{listed(flags)} cannot be used with {beside}; leave {them} out")
