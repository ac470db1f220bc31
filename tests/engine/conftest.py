import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from threading import Event, Thread

import pytest

import crosslane
from crosslane.engine import calibration
from tests.engine.decoding import load_endless
from tests.engine.watching import PATIENCE, QUICK, stations, until, until_idle
from tests.tiny_decoders import save_decoder


@pytest.fixture(scope="session")
def profile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def brief_calibration(profile_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(profile_cache))
    monkeypatch.setattr(calibration, "_REPEATS", 1)
    monkeypatch.setattr(calibration, "_LEAST_CPU_SHARE", 0)


@pytest.fixture
def deploy(tiny, brief_calibration):
    """Loads a tiny model, by its head or its folder, and closes it after the test."""
    with ExitStack() as models:

        def deploy(head="embedder", device="cpu", precision="fp32", **options):
            folder = tiny("bert", head, **QUICK) if isinstance(head, str) else head
            return models.enter_context(crosslane.load(folder, device, precision, 1, **options))

        yield deploy


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def decoder(decoder_folder):
    """Loads the tiny decoder, and closes it after the test."""
    with ExitStack() as models:
        yield lambda *args, **options: models.enter_context(
            load_endless(decoder_folder, *args, **options)
        )


@pytest.fixture
def spawn():
    """Calls a function on a new thread, which cannot keep the process alive if it hangs."""

    def spawn(function, *args, **options):
        def run():
            try:
                future.set_result(function(*args, **options))
            except BaseException as error:
                future.set_exception(error)

        future = Future()
        Thread(target=run, daemon=True).start()
        return future

    return spawn


@pytest.fixture
def busy(lanes, spawn):
    """In `with busy(model)`, each port of its first device is stuck on a batch, and calls queue."""

    @contextmanager
    def busy(model):
        station, blockers, stuck, released = stations(model)[0], [], [], Event()

        def stick(_device, batch):
            if not released.is_set():
                lanes.unwatched.append(batch)
                stuck.append(batch)
                assert released.wait(PATIENCE)

        until_idle(model)
        lanes.ran.clear()
        lanes.before = stick
        try:
            for _ in range(station.ports):
                until(lambda: station.has_room(time.monotonic()))
                blockers.append(spawn(model.classify if model.labels else model.embed, ["blue"]))
                until(lambda: len(stuck) == len(blockers))
            yield
        finally:
            released.set()
        for blocker in blockers:
            blocker.exception(PATIENCE)

    return busy
