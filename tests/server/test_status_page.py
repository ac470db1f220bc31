"""The status page, in headless Chromium. CHROMIUM names the program, if it is not on the PATH."""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from crosslane.server.monitoring.monitor import Monitor
from tests.server.running import PATIENCE, serving

HOSTILE = """<img src=x onerror="document.title='owned'"></script>&amp;""" + "long" * 30
KEY = "sesame"


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium: put it on the PATH, or set CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
        yield page
    assert not errors


@contextmanager
def loaded(server):
    """Queries, and enough bulk clients that one is always waiting."""
    done, headers = Event(), {"authorization": f"Bearer {KEY}"}

    def send(path, inputs, pause):
        while not done.wait(pause):
            server.http.post(path, json={"inputs": inputs}, headers=headers).raise_for_status()

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(send, "/embed", "a query", 0.005)]
        texts = [f"{i} " + "a long text " * 20 for i in range(300)]
        clients += [pool.submit(send, "/offline/embed", texts, 0) for _ in range(3)]
        try:
            yield
        finally:
            done.set()
    for client in clients:
        client.result()


def test_it_shows_a_server_under_load_and_then_its_absence(page, folders):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with serving(folders["embedder"], "--name", HOSTILE, "--api-key", KEY) as server:
        with loaded(server):
            page.goto(server.url.replace("//", f"//any:{KEY}@") + "/offline/status")
            expect(page.locator("#state")).to_have_text("Ready")
            for priority in ("online", "offline"):
                for figure in ("p50", "p99"):
                    line = page.locator(f"#{priority} path.{figure}").first
                    expect(line).to_have_attribute("d", re.compile(r"^M[\d.,]+L[\d.,LM]+$"))
                    headline = page.locator(f"#{priority} [data-figure={figure}]")
                    expect(headline).to_have_text(re.compile(r"^[\d.]+ m?s$"))
                area = page.locator(f"#lanes path.{priority}")
                assert area.evaluate("path => path.getBBox().height") > 0
            expect(page.locator("#lanes h2")).to_have_text("cpu load")
            expect(page.locator("#jobs tr:has(progress) td").first).to_have_text(HOSTILE)
            expect(page.locator("#models td").first).to_have_text(HOSTILE)
            assert page.locator("img").count() == 0

            page.set_viewport_size({"width": 360, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("#no-jobs")).to_be_visible()
    expect(page.locator("#state")).to_have_text("Unreachable")
    expect(page.locator("#notice")).to_contain_text("These figures are from")
    places = {re.sub(r"//.*@", "//", url).partition("?")[0] for url in asked}
    assert places == {f"{server.url}/offline/status", f"{server.url}/offline/status.json"}


def test_it_says_when_the_server_is_loading_degraded_or_new(page, server):
    monitor = Monitor([])
    monitor.tick(time.monotonic() + 1)
    loading = json.loads(monitor.snapshot(0))
    lane = {"name": "cuda:0", "problem": HOSTILE, "suspensions": 0}
    reply = {"json": loading}
    page.route("**/status.json?*", lambda route: route.fulfill(**reply))
    page.goto(f"{server.url}/status")
    state, notice = page.locator("#state"), page.locator("#notice")
    expect(state).to_have_text("Loading")
    expect(notice).to_contain_text("503")

    reply = {"json": loading | {"state": "degraded", "lanes": [lane], "history": []}}
    expect(state).to_have_text("Degraded")
    expect(notice).to_have_text(f"cuda:0 is out of use: {HOSTILE}")
    assert page.evaluate("points.length") > 0

    reply = {"status": 502}
    expect(notice).to_contain_text("The server answers with 502")

    reply = {"json": loading | {"state": "ready", "started": 1.0, "history": []}}
    expect(state).to_have_text("Ready")
    expect(notice).to_be_hidden()
    assert page.evaluate("points.length") == 0  # they were the last process's


def test_it_follows_the_colour_scheme_and_runs_no_other_script(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{server.url}/status")
        for scheme, is_light in (("light", True), ("dark", False)):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert (int(re.search(r"\d+", colour)[0]) > 128) == is_light
        with suppress(Error):
            page.add_script_tag(content="document.title = 'owned'")
        assert "crosslane" in page.title()
