"""The log: its lines, a stderr that misbehaves, and keeping users' text out."""

import asyncio
import json
import logging
import os
import select
import threading
import warnings
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from crosslane.cli.terminal import saying_warnings
from crosslane.server.monitoring import logs
from crosslane.server.monitoring.logs import Log
from crosslane.server.record import Record

SECRET = "my private diary"


def record(id="r", **fields):
    return Record(id, "/embed", 0.0, **{"status": 200, **fields})


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


def fail(text=SECRET):
    raise ValueError(text)


@pytest.fixture
def blocked():
    """A pipe that is full, as a file to read and a descriptor to write."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    try:
        while True:
            os.write(writing, b"\n" * 4096)
    except BlockingIOError:
        os.set_blocking(writing, True)
    with os.fdopen(reading, "rb") as file:
        yield file, writing
    os.close(writing)


def test_lines_are_json_in_order(capfd):
    began = datetime.now(UTC)
    with Log() as log:
        log.event("ready", "warning", name='a "b"\nc', path="not utf-8 \udc80")
        log.request(record(offline=True, model="m", lane="cpu", tokens=7, total=0.0012345678))
    event, request = lines_of(capfd.readouterr().err)
    for line in (event, request):
        assert began <= datetime.fromisoformat(line.pop("time")) <= datetime.now(UTC)
    assert event == {
        "level": "warning",
        "event": "ready",
        "name": 'a "b"\nc',
        "path": "not utf-8 \udc80",
    }
    wanted = {"event": "request", "priority": "offline", "lane": "cpu", "total_ms": 1.235}
    assert (wanted | {"id": "r", "model": "m", "tokens": 7}).items() <= request.items()


def test_an_event_does_not_wait_for_the_next_batch(monkeypatch):
    monkeypatch.setattr(logs, "_PERIOD", 3600)
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as file, os.fdopen(writing, "wb"), Log(writing) as log:
        log.event("listening")
        assert select.select([file], [], [], 60)[0]
        assert json.loads(file.readline())["event"] == "listening"


@pytest.mark.parametrize("blocking", [True, False])
def test_a_blocked_stderr_drops_requests_and_says_how_many(blocked, monkeypatch, blocking):
    monkeypatch.setattr(logs, "MAX_WAITING", 50)
    file, writing = blocked
    os.set_blocking(writing, blocking)
    with Log(writing) as log:
        for i in range(1000):
            log.request(record(str(i)))
        log.event("draining")
        lines = []
        for line in filter(bytes.strip, file):
            lines.append(json.loads(line))
            if {"dropped", "draining"} <= {each["event"] for each in lines}:
                break
    written = sum(line["event"] == "request" for line in lines)
    assert 50 <= written <= 60
    assert written + sum(line.get("lines", 0) for line in lines) == 1000


def test_leaving_does_not_wait_for_a_stuck_stderr(blocked, monkeypatch):
    monkeypatch.setattr(logs, "_PATIENCE", 0.05)
    file, writing = blocked
    with Log(writing) as log:
        log.event("stuck")
    assert log._thread.is_alive()
    assert b"stuck" in next(filter(bytes.strip, file))
    log._thread.join()


def test_a_full_disk_spoils_only_the_line_that_it_cuts(monkeypatch):
    disk, room, is_full = bytearray(), [10], threading.Event()

    def write(_, data):
        if not (taken := data[: room[0]]):
            room[0] = 10**6
            is_full.set()
            raise OSError("no space")
        room[0] -= len(taken)
        disk.extend(taken)
        return len(taken)

    monkeypatch.setattr(logs, "os", SimpleNamespace(write=write))
    with Log() as log:
        log.event("cut")
        assert is_full.wait(60)
        log.event("whole")
    _, rest = disk.decode().split("\n", 1)
    assert {(each["event"], each.get("lines")) for each in lines_of(rest)} == {
        ("dropped", 1),
        ("whole", None),
    }


def test_a_crash_has_types_and_frames_but_no_message(capfd):
    try:
        try:
            fail()
        except ValueError as error:
            raise KeyError(SECRET) from error
    except KeyError as error:
        with Log() as log:
            log.crash("r", error)
    text = capfd.readouterr().err
    [line] = lines_of(text)
    assert (line["event"], line["id"], line["error"]) == ("crash", "r", "KeyError")
    assert line["cause"]["error"] == "ValueError"
    assert line["cause"]["frames"][-1].endswith(" in fail")
    assert SECRET not in text


def test_what_python_and_libraries_report_is_logged_without_users_text(capfd):
    async def careless():
        async def task():
            fail()

        loop = asyncio.get_running_loop()
        loop.call_soon(fail, SECRET)
        loop.create_task(task())  # noqa: RUF006
        await asyncio.sleep(0.001)

    class Finalized:
        def __del__(self):
            fail()

    with Log():
        asyncio.run(careless())
        logging.getLogger("uvicorn.error").error("in the app", exc_info=ValueError(SECRET))
        logging.getLogger("uvicorn.access").warning("GET /?%s", SECRET)
        logging.getLogger("other").warning("%d", SECRET)
        (thread := threading.Thread(target=fail)).start()
        thread.join()
        Finalized()
    text = capfd.readouterr().err
    assert [(line["logger"], line.get("error")) for line in lines_of(text)] == [
        *[("asyncio", "ValueError")] * 2,
        ("uvicorn.error", "ValueError"),
        ("other", None),
        *[("python", "ValueError")] * 2,
    ]
    assert SECRET not in text


def test_other_handlers_are_set_aside_and_restored(capfd):
    logger = logging.getLogger("crosslane")
    with saying_warnings():
        with Log():
            logger.warning("the plan %s works again", "cpu")
            warnings.warn("careful", stacklevel=1)
        logger.warning("after")
    *during, after = capfd.readouterr().err.splitlines()
    assert [(each["level"], each["message"]) for each in map(json.loads, during)] == [
        ("warning", "the plan cpu works again"),
        ("warning", "UserWarning: careful"),
    ]
    assert after == "warning: after"


def test_a_server_logs_requests_and_none_of_their_text(server):
    word = "xyzzy"
    replies = [
        server.post(f"/v1/embeddings?{word}", input=word, model=word, user=word),
        server.post("/models/embedder/embed", inputs=word, prompt_name=word),
        server.http.post("/embed", content=f'{{"{word}'),
        good := server.post("/offline/embed", inputs=[word, word]),
    ]
    server.post(f"/models/{word}/embed", inputs=word)
    server.post(f"/{word}", inputs=word)
    for reply in [*replies, server.post("/embed", inputs="last")]:
        line = server.until_logged("request", id=reply.headers["x-request-id"])
        assert line["status"] == reply.status_code
    line = server.until_logged("request", id=good.headers["x-request-id"])
    wanted = {"route": "/embed", "model": "embedder", "priority": "offline", "inputs": 2}
    assert wanted.items() <= line.items()
    assert line["tokens"] == int(good.headers["x-compute-tokens"])
    assert word not in server.log_text()
