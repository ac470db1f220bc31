"""Kills, full disks and restarts, of a real server."""

import json
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from threading import Thread

import numpy as np
import openai
import pytest

import crosslane
from tests.batches.clients import holding_after, ids, keeping, line, numbered, texts, vectors
from tests.tiny_checkpoints import assert_close

# Each commit is slowed, and so is the gap between a write and its commit, for kills to land there.
SLOWED = """
import os, time
from crosslane.cli import main
from crosslane.server.batches import runner
runner._MOST_STRETCHES = runner._IN_FLIGHT = 2
sync = os.fdatasync
os.fdatasync = lambda descriptor: (time.sleep(0.02), sync(descriptor), time.sleep(0.02))
main()
"""


def spoiled(count):
    """Every seventh line is refused."""
    lines = numbered(count, dimensions=4)
    lines[::7] = (each.replace(b'"dimensions": 4', b'"dimensions": 0') for each in lines[::7])
    return lines


def assert_each_once(client, batch, embedder, count):
    output, errors = client.results(batch)
    good = [index for index in range(count) if index % 7]
    assert ids(output) == [f"id-{index}" for index in good]
    assert ids(errors) == [f"id-{index}" for index in range(0, count, 7)]
    assert [each["error"]["line"] for each in errors] == [*range(1, count + 1, 7)]
    with crosslane.load(embedder, "cpu", "fp32") as model:
        assert_close(vectors(output), model.embed(texts(count), dimensions=4)[good])


def test_twenty_kills_lose_and_repeat_nothing(embedder, tmp_path):
    rng, count, uploads, progress = random.Random(6), 12_000, {}, []

    def keep_uploading(client):
        with suppress(openai.APIConnectionError):
            while True:
                content = os.urandom(100_000)
                uploads[client.upload(content).id] = content
                time.sleep(0.03)

    for kill in range(20):
        with keeping(tmp_path, embedder, program=["-c", SLOWED]) as client:
            if not kill:
                batch = client.begin(spoiled(count))
            else:
                progress.append(client.batches.retrieve(batch.id).request_counts.completed)
                (uploader := Thread(target=keep_uploading, args=(client,))).start()
                if kill % 2:
                    client.until(batch, lambda now: now.request_counts.completed > progress[-1])
                time.sleep(rng.uniform(0, 0.12))
            client.server.process.kill()
            if kill:
                uploader.join()
    assert progress == sorted(progress)
    assert len({*progress}) >= 10, "the kills were to fall all along the batch"
    with keeping(tmp_path, embedder) as client:
        assert_each_once(client, batch, embedder, count)
        assert uploads
        assert all(client.files.content(id_).content == data for id_, data in uploads.items())
        assert {file.id for file in client.files.list()} == {*os.listdir(tmp_path / "files")}  # noqa: PTH208


def is_held(batch):
    return batch.errors is not None and batch.errors.data[0].code == "held_up"


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", tmp_path]).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_holds_a_batch_up_until_a_file_is_deleted(embedder, small_disk):
    with keeping(small_disk, embedder) as client:
        ballast = client.upload(bytes(3_200_000))
        batch = client.until(client.begin(spoiled(3000)), is_held)
        assert batch.status == "in_progress"
        with pytest.raises(openai.InternalServerError, match="No space left"):
            client.upload(bytes(1_000_000))
        assert client.embeddings.create(model="any", input="a query").data
        client.files.delete(ballast.id)
        assert_each_once(client, batch, embedder, 3000)
        assert not is_held(client.batches.retrieve(batch.id))


def test_a_write_that_fails_halfway_is_written_over(embedder, tmp_path):
    with keeping(tmp_path, embedder) as client:
        upload = client.upload(spoiled(3000))
        resource.prlimit(client.server.process.pid, resource.RLIMIT_FSIZE, (400_001, -1))
        batch = client.batches.create(
            input_file_id=upload.id, endpoint="/v1/embeddings", completion_window="24h"
        )
        client.until(batch, is_held)
    with keeping(tmp_path, embedder) as client:
        assert_each_once(client, batch, embedder, 3000)


@pytest.fixture
def begun(embedder, tmp_path):
    """A folder with a batch that was stopped, by SIGTERM, after a few blocks."""
    (hold := tmp_path / "hold").touch()
    with keeping(tmp_path, embedder, "--name", "m", program=holding_after(3, hold)) as client:
        batch = client.until(client.begin(numbered(2000)), lambda b: b.request_counts.completed)
        client.server.process.terminate()
        assert client.server.process.wait() == 0
    return batch


def test_a_batch_does_not_go_on_with_another_model_and_keeps_what_it_has(begun, tiny, tmp_path):
    with keeping(tmp_path, tiny("bert", "embedder", num_hidden_layers=1), "--name", "m") as client:
        assert (
            "no longer served or has changed" in client.until(begun, is_held).errors.data[0].message
        )
        client.batches.cancel(begun.id)
        output, errors = client.results(begun)
    assert 0 < len(output) < 2000
    assert ids(output + errors) == [f"id-{index}" for index in range(2000)]


def test_a_batch_goes_on_with_its_model_in_another_place(begun, embedder, tmp_path):
    moved = shutil.copytree(embedder, tmp_path / "moved")
    with keeping(tmp_path, moved, "--name", "m", "--device", "reference") as client:
        output, _ = client.results(begun)
    assert ids(output) == [f"id-{index}" for index in range(2000)]
    assert np.isfinite(vectors(output)).all()


def test_a_waiting_batch_is_bound_to_its_model_too(embedder, tiny, tmp_path):
    (hold := tmp_path / "hold").touch()
    with keeping(tmp_path, embedder, "--name", "m", program=holding_after(0, hold)) as client:
        client.begin(numbered(1))
        waiting = client.until(client.begin(numbered(1)), lambda batch: batch.model)
    with keeping(tmp_path, tiny("roberta", "embedder"), "--name", "m") as client:
        assert "has changed" in client.until(waiting, is_held).errors.data[0].message


def test_lines_keep_their_model_when_another_is_served_before_it(embedder, tiny, tmp_path):
    (hold := tmp_path / "hold").touch()
    lines = [
        line("bare", input="cat"),
        line("foreign", input="cat", model="text-embedding-3-small"),
    ]
    with keeping(tmp_path, embedder, "--name", "m", program=holding_after(0, hold)) as client:
        batch = client.until(client.begin(lines), lambda batch: batch.model)
    models = tiny("roberta", "embedder"), embedder, "--name", "new", "--name", "m"
    with keeping(tmp_path, *models) as client:
        output, _ = client.results(batch)
    assert [each["response"]["body"]["model"] for each in output] == ["m", "m"]


@pytest.mark.parametrize("kind", ["input", "output"])
def test_a_batch_that_lost_a_file_waits_and_then_gives_what_is_left(
    kind, begun, embedder, tmp_path
):
    source = tmp_path / "files" / begun.input_file_id
    (results,) = {*source.parent.iterdir()} - {source}
    if kind == "input":
        source.unlink()
    else:
        os.truncate(results, sum(map(len, results.read_bytes().splitlines(True)[:2])) + 9)
    with keeping(tmp_path, embedder, "--name", "m") as client:
        assert f"its {kind} file" in client.until(begun, is_held).errors.data[0].message
        client.batches.cancel(begun.id)
        batch = client.until(begun)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "lost_file")
        output = [*map(json.loads, client.files.content(batch.output_file_id).iter_lines())]
    count = batch.request_counts.completed
    assert ids(output) == [f"id-{index}" for index in range(count)]
    assert count == 2 if kind == "output" else count >= begun.request_counts.completed


def test_a_second_server_and_a_newer_format_are_refused(embedder, tmp_path):
    def refusal():
        command = [sys.executable, "-m", "crosslane", "serve", embedder, "--port", "0"]
        done = subprocess.run([*command, "--data-dir", tmp_path], capture_output=True, timeout=120)
        assert done.returncode == 1
        return done.stderr.decode()

    with keeping(tmp_path, embedder) as client:
        assert f"error: another server is using {tmp_path}" in refusal()
        assert client.upload(b"x").bytes == 1
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "has format 2, and this crosslane reads up to 1" in refusal()
