"""Calls to a Model that takes images."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from PIL import Image

import crosslane
from crosslane.engine import offloading
from crosslane.engine.images import decoding, feeding
from crosslane.errors import DeadlineError, ImageError, InputError, NumericalError
from crosslane.helpers import HelperError, Helpers
from tests.engine.watching import PATIENCE, assert_close
from tests.tiny_vision import encoded, picture

IMAGES = [encoded(picture(seed, 12, 9)) for seed in range(11)]
TOKENS = 17


@pytest.fixture
def model(seeing, monkeypatch):
    """Two images to a batch, and to a slice."""
    monkeypatch.setattr(feeding, "_CORES", 2)
    monkeypatch.setattr(feeding, "_EACH", 1)
    monkeypatch.setattr(feeding, "_helpers", pool := Helpers(1, yielding=False))
    monkeypatch.setattr(offloading, "_retry_at", 0.0)
    with crosslane.load(seeing(), "reference") as model:
        for offline in (False, True):
            model._deployment.at(offline).max_sequences = 2
        yield model
    pool.close()


@pytest.fixture
def alone(model):
    return np.concatenate([model.embed([image]) for image in IMAGES])


@pytest.fixture
def decodes(monkeypatch):
    """Add to it what is to be called before each image that this process decodes."""
    hooks, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: ([f() for f in hooks], decode(*args))[1])
    return hooks


def test_what_it_says_of_itself(model):
    assert isinstance(model, crosslane.Model)
    assert (model.dimensions, model.max_length, model.prompts) == (64, TOKENS, {})
    assert (model.embed([]).shape, model.classify([])) == ((0, 64), [])


def test_a_large_call_keeps_its_order_and_counts_its_tokens(model, alone):
    usage, before = crosslane.Usage(), sum(model.status().batches.values())
    assert_close(model.embed(iter(IMAGES), usage=usage), alone)
    assert usage == crosslane.Usage(tokens=11 * TOKENS)
    assert sum(model.status().batches.values()) > before


def test_dimensions_are_cut_before_normalizing(model, alone):
    wanted = alone[:, :5] / np.linalg.norm(alone[:, :5], axis=1, keepdims=True)
    assert_close(model.embed(IMAGES, dimensions=5, normalize=True), wanted)
    with pytest.raises(InputError, match="from 1 to 64"):
        model.embed(IMAGES, dimensions=65)


def test_an_event_loop_never_decodes(model, alone, decodes):
    threads = set()
    decodes.append(lambda: threads.add(threading.current_thread()))

    async def ask():
        return await asyncio.gather(model.aembed(IMAGES[:1]), model.aembed(IMAGES[1:]))

    assert_close(np.concatenate(asyncio.run(ask())), alone)
    assert threads
    assert threading.current_thread() not in threads


def test_decoding_is_parallel_and_stays_a_slice_ahead(model, decodes, lanes):
    pair, run = threading.Barrier(2), []
    decodes += [lambda: run.append(sum(lanes.sequences("gpu"))), lambda: pair.wait(PATIENCE)]
    model.embed(IMAGES[:10])
    assert all(index - done < 4 for index, done in enumerate(run))


def test_an_unread_image_may_be_given_many_times(model, tmp_path):
    picture(0, 600, 400).save(path := tmp_path / "a.png")
    with Image.open(path) as image:
        assert_close(model.embed([image] * 4), model.embed([path] * 4))


@pytest.mark.parametrize("priority", ["online", "offline"])
def test_the_first_bad_image_is_named(model, alone, tmp_path, monkeypatch, priority):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.png").write_bytes(IMAGES[0][:80])
    usage = crosslane.Usage()
    with pytest.raises(ImageError, match=r"^image 4 \(cut.png\) is corrupt"):
        model.embed([*IMAGES[:4], "cut.png", b"", *IMAGES], priority=priority, usage=usage)
    assert usage.tokens == 0
    assert_close(model.embed(IMAGES), alone)


def test_helpers_decode_offline_work_once_there_are_queries(model, alone, decodes, tmp_path):
    (path := tmp_path / "a.png").write_bytes(IMAGES[0])
    decodes.append(lambda: pytest.fail("it was decoded in this process"))
    assert_close(model.embed([path, *IMAGES[1:]], priority="offline"), alone)


def test_offline_work_outlives_its_helpers(model, alone, monkeypatch, caplog):
    (failed := Future()).set_exception(HelperError("it has died"))
    monkeypatch.setattr(Helpers, "submit", lambda *_: failed)
    assert_close(model.embed(IMAGES, priority="offline"), alone)
    assert caplog.text.count("it has died") == 1


def test_a_timeout_does_not_wait_for_decoding(model, decodes):
    decodes.append(lambda: released.wait(PATIENCE))
    released = threading.Event()
    try:
        for images in (IMAGES[:1], IMAGES):
            with pytest.raises(DeadlineError):
                model.embed(images, timeout=0.02)
    finally:
        released.set()


def test_nan_is_an_error_that_names_the_image(model, tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(IMAGES[0])
    lane = type(model._deployment.lanes[0])
    run = lane.run_timed
    monkeypatch.setattr(lane, "run_timed", lambda *a: (lambda r, t: (r * np.nan, t))(*run(*a)))
    for call in (model.embed, model.classify):
        with pytest.raises(NumericalError, match=r"^image 0 \(.*a\.png\) gets NaN"):
            call([path])


def test_a_trace_shows_the_decoding(model, tmp_path):
    with crosslane.trace(path := tmp_path / "trace.json"):
        model.embed(IMAGES[:1])
    spans = [event["args"] for event in json.loads(path.read_text()) if event["name"] == "decode"]
    assert spans == [{"tokens": TOKENS, "images": 1}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.embed(IMAGES, prompt="query"), "prompt is for texts"),
        (lambda m: m.embed(IMAGES, prefix=""), "prefix is for texts"),
        (lambda m: m.classify(IMAGES, long_text="refuse"), "long_text is for texts"),
        (lambda m: m.embed("a.png"), r"for one image, pass \[image\]"),
        (lambda m: m.embed(IMAGES[0]), r"for one image, pass \[image\]"),
        (lambda m: m.classify(picture()), r"for one image, pass \[image\]"),
        (lambda m: m.embed(set(IMAGES)), "must be a list of paths, bytes or PIL images, not set"),
        (lambda m: m.embed(IMAGES, priority="soon"), "priority must be"),
        (lambda m: m.embed_chunks(["a"]), "cannot embed_chunks: it is an image model"),
        (lambda m: m.rank("a", ["b"]), "cannot rerank: it is an image model"),
        (lambda m: m.generate("a"), "cannot generate: it is an image model"),
    ],
)
def test_what_means_nothing_for_images_is_refused(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_what_a_model_lacks_is_refused(seeing):
    with pytest.raises(InputError, match="quantize is for models of text"):
        crosslane.load(seeing(), "reference", quantize="q8_0")
    model = crosslane.load(seeing("vit", "plain"), "reference")
    with model, pytest.raises(InputError, match="with no classifier; use it to embed images"):
        model.classify(IMAGES)
    with pytest.raises(crosslane.CrosslaneError, match="closed"):
        model.embed(IMAGES)


def test_without_pillow_the_way_to_get_it_is_given(seeing):
    script = (
        "import sys; sys.modules['PIL'] = None; import crosslane; crosslane.load(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, os.fspath(seeing()), "reference"]
    last = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    assert last[-1].endswith("need Pillow; run: pip install '.[vision]'")
