"""A real server's start, health, guard and end."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.server.running import PATIENCE, serving

KEY = "open-sesame"
SITE = "https://app.example"
BULK = ["the cat sat on the mat " * 4] * 400  # large enough for a helper

# The command, with lanes that obey files in a folder.
SWITCHED = """
import pathlib, signal, sys, time
from crosslane.backends.base import Lane
from crosslane.backends.reference import _ReferenceLane
from crosslane.cli import main
from crosslane.errors import DeviceError

folder, run = pathlib.Path(sys.argv.pop(1)), Lane.run_timed

def run_timed(self, *arguments):
    if isinstance(self, _ReferenceLane) and (folder / "broken").exists():
        raise DeviceError("the GPU has fallen off the bus")
    while (folder / "hold").exists():
        (folder / "held").touch()
        time.sleep(0.01)
    return run(self, *arguments)

Lane.run_timed = run_timed
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
main()
"""


# The command, which takes loopback for an address that others can reach.
EXPOSED = """
import ipaddress
from crosslane.cli import main

ipaddress.IPv4Address.is_loopback = False
main()
"""


@pytest.fixture
def switched(tiny, tmp_path):
    program, env = ("-c", SWITCHED, str(tmp_path)), {"XDG_CACHE_HOME": str(tmp_path)}
    return lambda *flags, **options: serving(tiny(), *flags, program=program, env=env, **options)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stages(server):
    wanted = ("listening", "ready", "draining", "stopped")
    return [each["event"] for each in server.events() if each["event"] in wanted]


def is_all_json(server):
    return all(line.startswith("{") for line in server.log_text().splitlines())


def refuses_connections(server):
    try:
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)).close()
    except ConnectionError:
        return True
    return False


def children(server):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == server.process.pid:
                found.append(stat)
    return found


def has_ended(stat):
    try:
        return stat.read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def failure(*arguments):
    """The last line of a server that does not start, and the events before it."""
    command = [sys.executable, "-m", "crosslane", "serve", "--device", "cpu", "--host", "127.0.0.1"]
    ended = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE
    )
    *log, last = ended.stderr.splitlines()
    assert (ended.returncode, last[:7]) == (1, "error: "), ended.stderr
    return last, [json.loads(line)["event"] for line in log]


def test_a_port_in_use_is_found_before_any_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error, events = failure(tmp_path, "--port", port)
    assert str(port) in error
    assert "in use" in error
    assert "listening" not in events


def test_one_model_that_does_not_load_stops_the_server(tiny, tmp_path):
    error, events = failure(tiny(), tmp_path, "--port", 0)
    assert str(tmp_path) in error
    assert "ready" not in events


def test_health_waits_for_the_warm_up(switched, tmp_path):
    (tmp_path / "hold").touch()
    with switched(ready=False) as server:
        until((tmp_path / "held").exists)
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.get("/health").status_code == 503
        assert server.post("/embed", inputs="a").status_code == 503
        assert stages(server) == ["listening"]
        assert "set --api-key" not in server.log_text()

        (tmp_path / "hold").unlink()
        server.until_logged("ready")
        health = server.http.get("/health")
        assert (health.status_code, health.content) == (200, b"")


def test_health_follows_an_idle_gpu_and_requests_fall_back(switched, tmp_path):
    with switched("--device", "cpu,reference", "--plan", "gpu") as server:
        before = server.post("/embed", inputs="the cat")
        assert before.headers["x-lane"] == "reference"

        (tmp_path / "broken").touch()
        until(lambda: server.http.get("/health").status_code == 503)
        during = server.post("/embed", inputs="the cat")
        assert during.headers["x-lane"] == "cpu"
        np.testing.assert_allclose(during.json(), before.json(), atol=1e-4)

        (tmp_path / "broken").unlink()
        until(lambda: server.http.get("/health").status_code == 200)
        assert server.post("/embed", inputs="the cat").headers["x-lane"] == "reference"
        assert "fallen off the bus" in server.log_text()
        assert is_all_json(server)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_lets_requests_finish_and_leaves_no_helper(switched, tmp_path, number):
    with ThreadPoolExecutor() as pool, switched("--drain", PATIENCE) as server:
        (tmp_path / "hold").touch()
        reply = pool.submit(server.post, "/embed", inputs=BULK)
        until((tmp_path / "held").exists)
        helpers = children(server)
        assert helpers

        server.process.send_signal(number)
        server.until_logged("draining")
        until(lambda: refuses_connections(server))
        assert not reply.done()
        (tmp_path / "hold").unlink()

        assert len(reply.result().raise_for_status().json()) == len(BULK)
        assert server.process.wait(PATIENCE) == 0
        assert stages(server) == ["listening", "ready", "draining", "stopped"]
        assert is_all_json(server)
        until(lambda: all(map(has_ended, helpers)))


@pytest.mark.parametrize("twice", [False, True], ids=["the time is up", "a second signal"])
def test_what_outlasts_the_drain_gets_503(switched, tmp_path, twice):
    with ThreadPoolExecutor() as pool, switched("--drain", 3600 if twice else 0.1) as server:
        (tmp_path / "hold").touch()
        reply = pool.submit(server.post, "/v1/embeddings", input=BULK)
        until((tmp_path / "held").exists)
        server.process.terminate()
        if twice:
            server.until_logged("draining")
            server.process.terminate()
        assert reply.result().status_code == 503
        assert reply.result().json()["error"]["message"]
        (tmp_path / "hold").unlink()
        assert server.process.wait(PATIENCE) == 0


def test_a_signal_does_not_wait_for_the_load(switched, tmp_path):
    (tmp_path / "hold").touch()
    with switched(ready=False) as server:
        until((tmp_path / "held").exists)
        helpers = children(server)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert stages(server) == ["listening", "draining", "stopped"]
        until(lambda: all(map(has_ended, helpers)))


@pytest.mark.parametrize("flags", [[], ["--api-key", KEY]], ids=["open", "guarded"])
def test_an_exposed_server_with_no_key_gets_a_warning(tiny, flags):
    with serving(tiny(), *flags, program=("-c", EXPOSED)) as server:
        assert ("set --api-key" in server.log_text()) == (not flags)


@pytest.fixture(scope="module")
def guarded(tiny):
    """It is set up as a TEI container would be."""
    env = {
        "MODEL_ID": str(tiny()),
        "SERVED_MODEL_NAME": "tiny",
        "API_KEY": KEY,
        "CORS_ALLOW_ORIGIN": SITE,
        "HOSTNAME": "3f2a9c1d7e55",
        "MAX_BATCH_TOKENS": "16384",
    }
    with serving("--dtype", "float16", "--auto-truncate", "false", env=env) as server:
        yield server


def bearing(key):
    return {"Authorization": b"Bearer " + key.encode()}


def test_the_settings_of_tei_take_effect(guarded):
    assert guarded.url.startswith("http://127.0.0.1:")
    assert "MAX_BATCH_TOKENS has no effect" in guarded.log_text()
    for text, status in [("a", 200), ("cat " * 100, 422)]:
        reply = guarded.http.post("/models/tiny/embed", json={"inputs": text}, headers=bearing(KEY))
        assert reply.status_code == status


@pytest.mark.parametrize("prefix", ["", "/offline", "/models/tiny"])
def test_only_health_needs_no_key(guarded, prefix):
    for path in ["/health", "/ping", "/"]:
        assert guarded.http.get(prefix + path).status_code == (401 if "tiny" in prefix else 200)
    paths = guarded.http.get("/openapi.json", headers=bearing(KEY)).json()["paths"]
    routes = {(method, path) for path in paths for method in paths[path]}
    routes |= {("get", path) for path in ["/metrics", "/status", "/openapi.json"]}
    assert ("post", "/") in routes
    for method, path in routes - {("get", path) for path in ["/health", "/ping", "/"]}:
        assert guarded.http.request(method, prefix + path).status_code == 401, (method, path)


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("/embed", {"error", "error_type"}),
        ("/v1/embeddings", {"error"}),
        ("/offline/v2/rerank", {"id", "message", "detail"}),
    ],
)
def test_a_refusal_has_the_shape_of_its_api(guarded, path, keys):
    reply = guarded.post(path)
    assert (reply.status_code, set(reply.json())) == (401, keys)


def test_only_the_whole_key_will_do_and_it_is_never_logged(guarded):
    def status(headers):
        return guarded.http.post("/embed", json={"inputs": "a"}, headers=headers).status_code

    for wrong in [KEY[:-1], KEY + "x", KEY.upper(), "clé"]:
        assert status(bearing(wrong)) == 401, wrong
    for wrong in ["", "Bearer", KEY]:
        assert status({"Authorization": wrong}) == 401, wrong
    assert status(bearing(KEY)) == 200
    assert KEY[:-1] not in guarded.log_text()


def test_a_browser_may_give_the_key_as_a_password_but_only_to_read(guarded):
    assert "Basic" in guarded.http.get("/status").headers["www-authenticate"]
    assert guarded.http.get("/status", auth=("anyone", KEY)).status_code == 200
    assert guarded.http.get("/status", auth=(KEY, "wrong")).status_code == 401
    assert guarded.http.get("/status", headers={"Authorization": "Basic !"}).status_code == 401
    assert guarded.http.post("/embed", json={"inputs": "a"}, auth=("", KEY)).status_code == 401


def test_a_preflight_needs_no_key_and_only_the_given_site_is_allowed(guarded):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    allowed = guarded.http.options("/embed", headers=asking | {"Origin": SITE})
    assert allowed.is_success
    assert allowed.headers["access-control-allow-origin"] == SITE
    assert "authorization" in allowed.headers["access-control-allow-headers"].lower()
    other = guarded.http.options("/embed", headers=asking | {"Origin": "https://other.example"})
    assert "access-control-allow-origin" not in other.headers

    refusal = guarded.http.post("/embed", json={"inputs": "a"}, headers={"Origin": SITE})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, SITE)
