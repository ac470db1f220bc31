"""Folders of images, through the same jobs as texts. The library's results are the oracle."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import crosslane
from tests.cli.bulk import CPU, SUFFIXES, assert_same, hidden, read_rows, saved_texts
from tests.tiny_checkpoints import assert_close
from tests.tiny_vision import encoded, picture, save_vision

LABELS = [f"kind {number}" for number in range(120)]


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return save_vision(tmp_path_factory.mktemp("vit"), id2label=dict(enumerate(LABELS)))


@pytest.fixture(scope="module")
def model(vit):
    with crosslane.load(vit, "reference") as model:
        yield model


def write(names):
    paths = [Path("in", name) for name in names]
    for seed, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(encoded(picture(seed, 24, 20)))
    return paths


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_folder(cli, vit, model, suffix):
    names = ["B.JPG", "a/no suffix", "a10.png", 'a2\n"猫".png', os.fsdecode(b"\xff.png")]
    paths = write(names)
    write([".hidden.png"])
    Path("in/README.txt").write_text("Some pictures.")
    Path("in/notes.pdf").write_text("%PDF-1")
    done = cli("embed", vit, "in", "-o", f"out{suffix}", *CPU)
    assert "Skipped what is not an image: README.txt and 1 more." in done.err
    assert "Embedded 5 images on" in done.err
    rows = read_rows(f"out{suffix}")
    assert_close([row["embedding"] for row in rows], model.embed(paths))
    rows = read_rows("out.files.jsonl") if suffix == ".npy" else rows
    assert [row["file"] for row in rows] == [*names[:-1], r"\xff.png"]


def test_a_cameras_names_may_start_with_an_underscore(cli, vit, tiny):
    write(["_DSC0001.JPG", "._DSC0001.JPG", "_thumbnails/a.png", "_SUCCESS"])
    assert [row["file"] for row in cli("embed", vit, "in", *CPU).rows] == ["_DSC0001.JPG"]
    Path("in/a.txt").write_text("a cat")
    assert [row["file"] for row in cli("embed", tiny(), "in", *CPU).rows] == ["a.txt"]


def test_classifying(cli, vit, model, monkeypatch):
    [expected] = model.classify(write(["a.png"]))
    best = sorted(expected, key=expected.get, reverse=True)
    command = "classify", vit, "in/a.png", *CPU
    [row] = cli(*command).rows
    assert (row["file"], row["label"]) == ("a.png", best[0])
    assert row["probabilities"] == pytest.approx(expected, abs=1e-4)
    assert list(cli(*command, "--top-k", 2).rows[0]["probabilities"]) == best[:2]
    assert "the 120 labels" in cli(*command, "-o", "out.npy").err
    assert_close(np.load("out.npy"), [[*expected.values()]])
    assert cli(*command, "-o", "out.parquet").status == 0
    assert read_rows("out.parquet") == [row | {"probabilities": pytest.approx(expected, abs=1e-4)}]
    assert "use .jsonl" in cli(*command, "--top-k", 2, "-o", "out.npy").refusal
    monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 1)
    shown = cli(*command)
    assert list(shown.rows[0]["probabilities"]) == best[:5]
    assert "--top-k" in shown.err


def test_bad_images(cli, vit, model):
    paths = write([f"{number}.png" for number in range(6)])
    paths[1].write_bytes(paths[1].read_bytes()[:99])
    paths[2].write_bytes(b"")
    paths[4].write_bytes(encoded(Image.new("1", (10_000, 10_000))))
    assert "error: in/1.png: the image is corrupt" in cli("embed", vit, "in", *CPU).refusal
    done = cli("embed", vit, "in", "--rejects", "bad.jsonl", *CPU)
    assert "Rejected 3 images" in done.err
    assert done.column("row") == [0, 3, 5]
    assert_close(done.column("embedding"), model.embed([paths[0], paths[3], paths[5]]))
    rejects = {each["file"]: each["cause"] for each in read_rows("bad.jsonl")}
    assert list(rejects) == ["1.png", "2.png", "4.png"]
    assert "10,000 x 10,000 pixels" in rejects["4.png"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_resuming_in_a_folder_that_has_moved(cli, vit, stop_after, suffix):
    paths = write([f"{number:02}.png" for number in range(50)])
    paths[3].write_bytes(b"")
    cli("embed", vit, "in", "-o", f"whole{suffix}", "--rejects", "whole.bad", *CPU)
    options = "-o", f"out{suffix}", "--rejects", "out.bad", *CPU
    stop_after(2)
    assert cli("embed", vit, "in", *options).status == 143
    done = saved_texts(f"out{suffix}")
    shutil.move("in", "moved")
    assert f"Resumed after {done} images" in cli("embed", vit, "moved", *options).err
    assert_same(f"out{suffix}", f"whole{suffix}")
    assert json.loads(Path("out.bad").read_text())["row"] == 3
    assert not hidden()


def test_after_a_bad_image_only_those_that_are_not_done_may_change(cli, vit, stop_after):
    paths = write([f"{number:02}.png" for number in range(40)])
    paths[35].write_bytes(b"")
    command = "embed", vit, "in", "-o", "out.jsonl", *CPU
    assert "mend the image or add --rejects" in cli(*command).err
    paths[35].unlink()
    first = paths[0].read_bytes()
    shutil.copy(paths[1], paths[0])
    assert "in/00.png has changed" in cli(*command).refusal
    paths[0].write_bytes(first)
    assert "Resumed after" in cli(*command).err
    assert len(read_rows("out.jsonl")) == 39


def test_the_wrong_kind_of_input_or_option(cli, vit, tiny):
    write(["a.png"])
    Path("paths.txt").write_text("in/a.png\n")
    for command, message in [
        (["embed", tiny(), "in"], "in/a.png: it is an image"),
        (["embed", vit, "paths.txt"], "takes images, and paths.txt has none"),
        (["embed", vit, "--text", "in/a.png"], "takes images"),
        (["embed", vit, "in", "--column", "a", "--prompt", "query"], "--prompt and --column"),
        (["embed", vit, "in", "--long-text", "split"], "--long-text cannot"),
        (["rerank", vit, "in", "--query", "a"], "--query cannot"),
        (["generate", vit, "--prompt", "a"], "cannot generate"),
        (["embed", vit, "in", "-o", "out", "--ray", "local"], "--ray"),
    ]:
        assert message in cli(*command, *CPU).refusal


@pytest.mark.parametrize(
    "command", [["embed"], ["classify"], ["rerank", "--query", "a"], ["generate"], ["serve"]]
)
def test_a_graph_is_for_python(cli, command):
    message = cli(*command, "model.onnx").refusal
    assert "crosslane.load(...).run" in message
    assert "crosslane plan" in message
