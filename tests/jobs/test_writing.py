import datetime
import decimal
import json
import os
import stat
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crosslane.errors import InputError, OutputError
from crosslane.jobs.answering import Answer
from crosslane.jobs.outputs import Targets, open_outputs
from crosslane.jobs.reading import source_of
from crosslane.jobs.results import Results
from crosslane.jobs.workers import About

SUFFIXES = [".npy", ".jsonl", ".parquet"]
SOURCE = source_of([], "test")


def vectors(rows, width=4):
    random = np.random.default_rng(rows)
    scales = 10.0 ** random.integers(-20, 20, (rows, width))
    return (random.normal(size=(rows, width)) * scales).astype(np.float32)


def write(path, blocks, id_blocks=None, id_type=None, then=lambda: None):
    source = replace(SOURCE, has_ids=bool(id_blocks), id_type=id_type)
    with open_outputs(Targets(path), source, {}, chunked=False, restart=False) as outputs:
        nothing = Results("embedding", blocks[0][:0], np.arange(0))
        tally = outputs.begin(About("digest", "fp32", 8, {}), nothing)
        for block, ids in zip(blocks, id_blocks or [None] * len(blocks), strict=True):
            records = [("", id_, n) for n, id_ in enumerate(ids or [None] * len(block), 1)]
            found = Answer(records, [""] * len(block))
            found.results = Results("embedding", block, np.arange(len(block)))
            outputs.write(found, tally)
        then()
        outputs.finish(tally)


def write_ids(path, *id_blocks, id_type=None):
    write(path, [vectors(len(ids)) for ids in id_blocks], id_blocks, id_type)


def column(path, name):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".parquet":
        return pq.read_table(path)[name].to_pylist()
    return [json.loads(line)[name] for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_vectors_read_back_bit_for_bit(tmp_path, suffix):
    blocks = [vectors(0), vectors(3, 8)[:, :4], vectors(40_000), vectors(5)]
    path = tmp_path / f"out{suffix}"
    write(path, blocks)
    np.testing.assert_array_equal(np.float32(column(path, "embedding")), np.concatenate(blocks))
    assert list(tmp_path.iterdir()) == [path]
    if suffix != ".npy":
        assert column(path, "row") == list(range(40_008))


def test_an_empty_output_keeps_its_shape(tmp_path):
    write(tmp_path / "out.npy", [vectors(0)])
    write(tmp_path / "out.parquet", [vectors(0)], [[]])
    assert np.load(tmp_path / "out.npy").shape == (0, 4)
    assert pq.read_schema(tmp_path / "out.parquet").field("embedding").type.list_size == 4


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("id_", ["007", 7, 2**63 - 1, 1.5, True, None])
def test_ids_keep_their_type(tmp_path, suffix, id_):
    write_ids(tmp_path / f"out{suffix}", [], [None], [id_])
    assert repr(column(tmp_path / f"out{suffix}", "id")) == repr([None, id_])


@pytest.mark.parametrize(
    ("id_", "type_", "in_json"),
    [
        (2**64 - 1, pa.uint64(), 2**64 - 1),
        (b"\x01\xff", pa.binary(2), "01ff"),
        (decimal.Decimal("1.50"), pa.decimal128(5, 2), "1.50"),
        (datetime.date(2024, 2, 1), pa.date32(), "2024-02-01"),
    ],
)
def test_declared_id_types_are_kept(tmp_path, id_, type_, in_json):
    write_ids(tmp_path / "out.parquet", [id_], id_type=type_)
    write_ids(tmp_path / "out.jsonl", [id_], id_type=type_)
    assert pq.read_table(tmp_path / "out.parquet")["id"].chunk(0) == pa.array([id_], type_)
    assert column(tmp_path / "out.jsonl", "id") == [in_json]


@pytest.mark.parametrize(
    ("first", "second"),
    [(1, "b"), (1, 1.5), (1, 2**70), (1, {"a": 1}), ("a", "\ud800")],
    ids=range(5),
)
def test_ids_that_only_json_can_hold(tmp_path, first, second):
    with pytest.raises(InputError, match=r"number 2: the text has an id .* write \.jsonl"):
        write_ids(tmp_path / "out.parquet", [first, second])
    write_ids(tmp_path / "out.jsonl", [first, second])
    assert column(tmp_path / "out.jsonl", "id") == [first, second]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    def interrupt():
        raise KeyboardInterrupt

    path = tmp_path / f"out{suffix}"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write(path, [vectors(40_000)], then=interrupt)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_stays_and_its_target_keeps_its_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link.npy"
    target.touch()
    target.chmod(0o640)
    link.symlink_to("target")
    write(link, [vectors(2)])
    assert link.is_symlink()
    assert np.load(target).shape == (2, 4)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_new_file_gets_the_usual_permissions_under_the_longest_name(tmp_path):
    path, usual = tmp_path / ("n" * 251 + ".npy"), tmp_path / "usual"
    usual.touch()
    write(path, [vectors(2)])
    assert path.stat().st_mode == usual.stat().st_mode


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anything
    (tmp_path / "out.npy").write_text("old")
    with pytest.raises(OutputError, match="read-only"):
        write(tmp_path / "out.npy", [vectors(2)])


def test_a_named_pipe_is_written_through_and_not_replaced(tmp_path):
    path = tmp_path / "out.jsonl"
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write(path, [vectors(2)])
        assert len(pipe.readlines()) == 2
    assert path.is_fifo()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.csv", r"end its name in \.npy"),
        ("absent/out.npy", "create its folder"),
        ("folder.npy", "name a file"),
        ("loop.npy", "symbolic links"),
    ],
)
def test_a_bad_path_is_refused(tmp_path, name, message):
    (tmp_path / "folder.npy").mkdir()
    (tmp_path / "loop.npy").symlink_to("loop.npy")
    with pytest.raises(OutputError, match=f"{name}: .*{message}"):
        write(tmp_path / name, [vectors(2)])
