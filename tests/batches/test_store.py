import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import crosslane
from crosslane.jobs.store import BatchRow, FileRow, Progress, Store, StoreError

INPUT, OUTPUT, ERRORS = (f"file-{digit * 24}" for digit in "123")
BATCH = BatchRow("batch_1", "/v1/embeddings", INPUT, "24h", "null", 10, 99, 50, OUTPUT, ERRORS)


def with_batch(folder):
    store = Store(folder)
    store.path(INPUT).write_bytes(b"input")
    store.add_file(FileRow(INPUT, "name", "batch", 5, 10, 20))
    assert store.add_batch(BATCH)
    return store


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.binary(), st.binary(), st.booleans(), st.booleans()), max_size=8))
def test_results_are_those_that_were_committed_whatever_else_was_written(steps):
    with tempfile.TemporaryDirectory() as folder:
        store, kept = with_batch(Path(folder)), []
        for output, errors, fails, reopens in steps:
            stretch = Progress(len(kept), len(kept) + 1, output, errors, 1, 2, 3, [])
            if fails:
                with (
                    patch.object(store, "_update", side_effect=StoreError),
                    pytest.raises(StoreError),
                ):
                    store.advance(BATCH.id, [stretch])
            else:
                store.advance(BATCH.id, [stretch])
                kept.append(stretch)
                with pytest.raises(ValueError, match="checkpoint"):
                    store.advance(BATCH.id, [stretch])
            if reopens:
                store.close()
                store = Store(Path(folder))
        row = store.finish(BATCH.id, "completed", 30)
        assert (row.completed, row.failed, row.tokens) == tuple(n * len(kept) for n in (1, 2, 3))
        for id_, field in ((OUTPUT, "output"), (ERRORS, "errors")):
            expected = b"".join(getattr(stretch, field) for stretch in kept)
            assert (store.file(id_, 30) is not None) == store.path(id_).exists() == bool(expected)
            assert not expected or store.path(id_).read_bytes() == expected
        store.close()


def test_an_expired_input_is_kept_for_its_batch_and_no_longer(tmp_path):
    with closing(with_batch(tmp_path)) as store:
        store.sweep(25)
        assert (store.file(INPUT, 25), store.path(INPUT).exists()) == (None, True)
        assert not store.add_batch(replace(BATCH, id="batch_2", created_at=25))
        store.finish(BATCH.id, "completed", 26)
        store.sweep(26)
        assert not store.path(INPUT).exists()


def test_results_that_something_has_cut_short_are_not_added_to(tmp_path):
    with closing(with_batch(tmp_path)) as store:
        store.advance(BATCH.id, [Progress(0, 1, b"one\n", b"", 1, 0, 1, [])])
        store.path(OUTPUT).write_bytes(b"on")
        with pytest.raises(StoreError, match="has lost some"):
            store.advance(BATCH.id, [Progress(1, 2, b"two\n", b"", 1, 0, 1, [])])


def test_only_its_own_strays_are_removed(tmp_path):
    with_batch(tmp_path).close()
    for name in (Store.new_id(), "notes.txt"):
        (tmp_path / "files" / name).touch()
    Store(tmp_path).close()
    assert {path.name for path in (tmp_path / "files").iterdir()} == {INPUT, "notes.txt"}


def another_programs(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE theirs (x)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "has files but no store.sqlite"),
        (lambda path: path.write_bytes(b""), "has files but no store.sqlite"),
        (lambda path: path.write_bytes(b"x" * 999), "not a database"),
        (another_programs, "another program's"),
    ],
)
def test_a_spoiled_folder_is_refused_and_its_files_are_left(tmp_path, spoil, cause):
    with_batch(tmp_path).close()
    spoil(tmp_path / "store.sqlite")
    with pytest.raises(StoreError, match=cause):
        Store(tmp_path)
    assert (tmp_path / "files" / INPUT).exists()


def test_a_folder_of_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / OUTPUT).write_bytes(b"one\ntorn")
    with closing(Store(tmp_path)) as store:
        assert store.file(INPUT, 15) == FileRow(INPUT, "name", "batch", 5, 10, 20)
        (row,) = store.unfinished()
        assert (row.status, row.model, row.input_done, row.completed) == ("in_progress", "m", 1, 1)
        store.advance(row.id, [Progress(1, 2, b"two\n", b"", 1, 0, 1, [])])
        store.finish(row.id, "completed", 30)
        assert store.path(OUTPUT).read_bytes() == b"one\ntwo\n"


def test_a_models_digest_stays_what_stored_work_holds(editable):
    path = editable("bert", "embedder") / "model.safetensors"
    tensors = {
        name: (np.arange(each.size, dtype=np.float32) % 7 / 64).reshape(each.shape)
        for name, each in load_file(path).items()
    }
    digests = []
    for _ in range(2):
        save_file(tensors, path)
        with crosslane.load(path.parent, "reference") as model:
            digests.append(model._interface.digest)
        tensors["embeddings.word_embeddings.weight"][0, 1] += 1
    assert digests[0] == "28ece1df0c0233d7d32ea6f60d550133" != digests[1]
