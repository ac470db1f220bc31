"""Joining or starting a cluster."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, services

from crosslane.cli.terminal import say
from crosslane.errors import CrosslaneError, InputError

_CONNECT_SECONDS = 5


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A cluster that is started here ends here."""
    on_term = signal.getsignal(signal.SIGTERM)
    found = _find(address)
    with redirect_stdout(sys.stderr):  # for Ray's news of nodes that die
        try:
            if found is None:
                with keeping_to_this_machine():
                    _init("local", include_dashboard=False)
            else:
                _init(found)
            signal.signal(signal.SIGTERM, on_term)  # Ray's own handler exits with another status
            yield
        finally:
            ray.shutdown()


@contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    """Nodes that start within this stay on loopback, and ask and tell the network nothing."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        patch.dict(os.environ, settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        # With no dashboard, its process only gathers usage statistics. Even with those off it asks
        # the clouds' metadata addresses where it is, and no setting stops that.
        patch.object(node.Node, "start_api_server"),
    ):
        yield


def _find(address: str) -> str | None:
    """None means: start one. Ray itself would retry a dead address for minutes."""
    if address == "auto" and not (address := os.environ.get("RAY_ADDRESS", "")):
        for known in (services.find_bootstrap_address(None), *services.find_gcs_addresses()):
            if known and _answers(known):  # a cluster that was killed leaves its address behind
                return str(known)
        say("No Ray cluster is running here; starting a local one.")
        return None
    if address == "local":
        return None
    if address == "auto":
        raise InputError("RAY_ADDRESS is auto; unset it, or give the head's HOST:PORT")
    if not _answers(address):
        raise InputError(
            f"no Ray cluster answers at {address}; check the address, or use --ray local"
        )
    return address


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(
            f"{address!r} is not the address of a Ray head; give auto, local, or the HOST:PORT "
            "that `ray start` printed, and run the command on one of the cluster's nodes"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError):
        return False
    return True


def _init(address: str, include_dashboard: bool | None = None) -> None:
    try:
        ray.init(
            address,
            include_dashboard=include_dashboard,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())
        raise CrosslaneError(
            f"cannot use the Ray cluster at {address} ({cause}); run the command on one of its "
            "nodes, with the same Python and Ray"
        ) from error
