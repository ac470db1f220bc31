import json
import os
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

from crosslane.jobs.outputs import Outputs
from tests.cli.bulk import CPU, LONG, assert_same, read_rows


@pytest.fixture
def embed(cli, tiny):
    return lambda *arguments: cli("embed", tiny(), *arguments, *CPU)


def lay_out(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_folder_is_read_in_order_without_what_is_hidden(embed):
    lay_out({"d/a2.txt": "mat\n\nsat\n", "d/a10.csv": "text\nblue\n", "d/a/z.jsonl": '"cat"\n'})
    lay_out({"d/B.txt": "green\n", "d/a3.txt": "", "d/.x": "no", "d/_y/z": "no", "d/.git/z": "no"})
    Path("d/a/up").symlink_to("..")
    alone = embed(*(f"--text={text}" for text in ["green", "cat", "blue", "mat", "sat"])).rows
    files = ["B.txt", "a/z.jsonl", "a10.csv", "a2.txt", "a2.txt"]
    expected = [row | {"file": file} for row, file in zip(alone, files, strict=True)]
    assert_same(embed("d").rows, expected)
    summary = embed("d", "-o", "d/out.parquet", "--rejects", "d/bad").err
    assert_same("d/out.parquet", expected)
    assert "Read 5 files in d." in summary
    assert "B.txt and 2 more: Read as plain text" in summary
    assert "starting at line 2 of a2.txt" in summary

    Path("d/out.parquet").unlink()
    Path("d/bad").unlink()
    assert "d/v.files.jsonl says which" in embed("d", "-o", "d/v.npy").err
    spans = [tuple(line.values()) for line in read_rows("d/v.files.jsonl")]
    assert spans[2:] == [("a10.csv", 2, 1), ("a2.txt", 3, 2), ("a3.txt", 5, 0)]
    assert "from an earlier job" in embed("--text", "cat", "-o", "d/v.npy").err
    assert "for file names" in embed("d", "-o", "w.npy", "--trace", "w.files.jsonl").refusal


@pytest.mark.parametrize("flag", ["-o", "--rejects", "--trace"])
def test_no_file_of_the_input_folder_is_written_over(embed, flag):
    lay_out({"d/a.jsonl": '"cat"', "d/b.jsonl": '"mat"'})
    assert "a file of the input folder" in embed("d", flag, "d/b.jsonl").refusal
    assert Path("d/b.jsonl").read_text() == '"mat"'


def test_an_input_that_is_rewritten_during_the_job_fails_it(embed, monkeypatch):
    lay_out({"a.txt": "cat\nmat\n"})
    write = Outputs.write
    monkeypatch.setattr(Outputs, "write", lambda *a: (lay_out({"a.txt": "sat\n"}), write(*a)))
    assert "a.txt changed during the job" in embed("a.txt", "-o", "out.npy").refusal
    assert not Path("out.npy").exists()


def test_a_folders_faults_name_the_file(embed):
    lay_out({"d/_only": "cat"})
    assert "d: the folder has no files" in embed("d").refusal
    lay_out({"d/a.txt": f"cat\n{LONG}\n", "d/b.txt": "cat\n"})
    assert "d/a.txt, line 2: the text has more" in embed("d", "--long-text", "refuse").refusal
    lay_out({"d/c.pdf": "%PDF-1.4"})
    assert "d/c.pdf: it is a PDF" in embed("d", "--rejects", "bad").refusal
    os.mkfifo("d/pipe")
    assert "d/pipe: it is a pipe" in embed("d").refusal


@pytest.mark.parametrize(
    ("name", "line", "cause", "raw"),
    [
        ("a.jsonl", b'{"id": "b", "text": "x', "not valid JSON", None),
        ("a.jsonl", b'{"id": "b"}', "no column 'text'", None),
        ("a.jsonl", b'{"id": "b", "text": 5}', "is a number", None),
        ("a.jsonl", b"[1]", "JSON array", None),
        ("a.jsonl", b'{"id": "b", "text": "\xff"}', "not UTF-8", r'{"id": "b", "text": "\xff"}'),
        ("a.jsonl", b'{"id": "b", "text": "\\ud800"}', "surrogate", "\ud800"),
        ("a.jsonl", b'{"id": 2, "text": "x"}', "an id of type int64", "x"),
        ("a.csv", b'b,"x\ny",z', "has 3 fields", None),
        ("a.csv", b"id,text", "header is repeated", None),
        ("a.csv", b'b,"x\n\xff"', "not UTF-8", 'b,"x\n\\xff"'),
        ("a.csv", b"b," + LONG.encode(), "has more than", LONG),
    ],
    ids=range(11),
)
def test_a_bad_row_fails_alone(embed, name, line, cause, raw):
    form = '{{"id": "{}", "text": "{}"}}\n' if name == "a.jsonl" else "{},{}\n"
    head = ("\n" if name == "a.jsonl" else "id,text\n") + form.format("a", "café")
    lay_out({name: head.encode() + line + b"\n" + form.format("c", "cat").encode()})
    command = [name, "--id-column", "id", "--long-text", "refuse", "-o", "out.parquet"]
    assert cause in embed(*command).refusal
    assert "Rejected 1 row, " in embed(*command, "--rejects", "bad").err
    [reject] = read_rows("bad")
    assert cause in reject["cause"]
    found = [reject[key] for key in ["file", "line", "row", "raw"]]
    assert found == [name, 3, 1, raw or line.decode()]
    first, last = embed("--text", "café", "--text", "cat").rows
    assert_same("out.parquet", [first | {"id": "a"}, last | {"id": "c", "row": 2}])


def test_an_array_has_nan_for_a_rejected_row(embed):
    lay_out({"a.txt": b"\xef\xbb\xbfcat\nm\xe4t\n" + f"{LONG}\n".encode() * 40 + b"cat\n"})
    embed("a.txt", "--long-text", "refuse", "--rejects", "bad", "-o", "out.npy")
    vectors = np.load("out.npy")
    assert np.isnan(vectors).all(axis=1).tolist() == [False, *[True] * 41, False]
    np.testing.assert_allclose(vectors[0], vectors[-1], atol=1e-5)
    assert [reject["row"] for reject in read_rows("bad")] == list(range(1, 42))


def test_a_text_that_gets_nan_is_rejected(cli, editable):
    path = editable() / "model.safetensors"
    weights = load_file(path)
    word = json.loads((path.parent / "tokenizer.json").read_text())["model"]["vocab"]["cat"]
    next(array for name, array in weights.items() if "word_embeddings" in name)[word] = 3e38
    path.unlink()
    save_file(weights, path)
    lay_out({"a.txt": "mat\ncat\nsat\n"})
    assert cli("embed", path.parent, "a.txt", "--rejects", "bad", *CPU).column("row") == [0, 2]
    assert "NaN" in read_rows("bad")[0]["cause"]


@pytest.mark.parametrize(
    ("first", "later"),
    [([1], [2.5]), ([date(2020, 1, 1)], [datetime(2020, 1, 2, 3)]), (np.float32([np.nan]), [0.1])],
)
def test_a_later_files_ids_are_not_rounded_to_fit(embed, first, later):
    Path("d").mkdir()
    for name, ids in [("a", first), ("b", later)]:
        pq.write_table(pa.table({"id": ids, "text": ["cat"]}), f"d/{name}.parquet")
    assert "d/b.parquet, row 1: " in embed("d", "--id-column", "id", "-o", "out.parquet").refusal


def test_a_column_that_began_with_nulls_says_so(embed, stop_after):
    ids = [None] * 300 + [1]
    lay_out({"a.jsonl": "".join(json.dumps({"id": id_, "text": "cat"}) + "\n" for id_ in ids)})
    assert "every id was null" in embed("a.jsonl", "--id-column", "id", "-o", "out.parquet").err


def test_a_later_files_ids_must_fit_the_column(embed):
    Path("d").mkdir()
    for name, id_ in [("a", 1), ("b", "x"), ("c", 3)]:
        pq.write_table(pa.table({"id": [id_], "text": ["cat"]}), f"d/{name}.parquet")
    command = ["d", "--id-column", "id", "-o", "out.parquet"]
    assert "d/b.parquet, row 1: the text has an id of type str" in embed(*command).refusal
    embed(*command, "--rejects", "bad")
    assert [row["id"] for row in read_rows("out.parquet") + read_rows("bad")] == [1, 3, "x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "never closed"),
        ("a.json", '[\n{"text": "a"}\n]\n', "JSON array"),
        ("a.txt", "cat\n".encode("utf-16") + b"\x00\xd8a\x00", "not valid utf-16"),
        ("a.csv", b"\xef\xbb\xbf\xff,text\n1,a\n", "line 1: it is not valid utf-8"),
    ],
)
def test_a_fault_that_leaves_later_rows_in_doubt_still_stops(embed, name, content, message):
    lay_out({name: content})
    assert message in embed(name, "--rejects", "bad").refusal
    assert not Path("bad").exists()


@pytest.mark.parametrize(
    ("rejects", "message"),
    [("a.txt", "the input"), ("o.jsonl", "the output"), ("-", "needs the"), ("x/y", "its folder")],
)
def test_a_bad_place_for_rejects_is_refused_at_once(cli, rejects, message):
    lay_out({"a.txt": "cat"})
    assert message in cli("embed", "./none", "a.txt", "-o", "o.jsonl", "--rejects", rejects).refusal
    assert [path.name for path in Path().iterdir()] == ["a.txt"]
