import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

import crosslane
from crosslane.backends import Device
from crosslane.cli import commands

CPU = ["--device", "cpu", "--precision", "fp32", "--threads", "1"]
LONG = "the blue cat sat on the green mat " * 20
TEXTS = [LONG, "", *(f'cat {i}, "dog"' for i in range(40))]
IDS = [f"{i:03}" for i in range(len(TEXTS))]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def load(folder):
    return crosslane.load(folder, "cpu", "fp32", 1)


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    rows = list(zip(IDS, TEXTS, strict=True))
    for name, delimiter in [("in.csv", ","), ("in.tsv", "\t")]:
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("key", "text"), *rows])
    lines = [json.dumps({"key": key, "text": text}) for key, text in rows]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    pq.write_table(pa.table({"key": IDS, "text": TEXTS}), tmp_path / "in.parquet")


@pytest.mark.parametrize("name", ["in.csv", "in.tsv", "in.jsonl", "in.parquet"])
def test_every_input_gives_the_models_vectors_in_every_output(cli, tiny, name):
    with load(tiny()) as model:
        expected = model.embed(TEXTS)
    printed = cli("embed", tiny(), name, "--id-column", "key", *CPU)
    assert_close(printed.column("embedding"), expected)
    assert (printed.column("row"), printed.column("id")) == (list(range(len(TEXTS))), IDS)

    assert cli("embed", tiny(), name, "-o", "out.npy", *CPU).rows == []
    assert_close(np.load("out.npy"), expected)
    assert cli("embed", tiny(), name, "--id-column", "key", "-o", "out.parquet", *CPU).rows == []
    table = pq.read_table("out.parquet").to_pydict()
    assert_close(table["embedding"], expected)
    assert table["id"] == IDS


def test_the_summary_tells_what_happened(cli, tiny):
    Path("a.csv").write_bytes(f"Title\nid,text\n1,café\n\n2,\n3,{LONG}\n".encode("cp1252"))
    summary = cli("embed", tiny(), "a.csv", "-o", "out.npy", *CPU).err
    for fact in [
        "Read as Windows-1252",
        "Took line 2 as the header",
        "Skipped 1 blank line, starting at line 4",
        "1 empty text",
        "Embedded 3 texts on cpu in fp32",
        "1 truncated to 48 tokens",
    ]:
        assert fact in summary


def test_options_reach_the_model(cli, editable):
    folder = editable()
    settings = folder / "config_sentence_transformers.json"
    settings.write_text(json.dumps({"prompts": {"query": "query "}}))
    options = ["--prompt", "query", "--dimensions", 8, "--no-normalize"]
    outcome = cli("embed", folder, "--text", "cat", "--text", "dog", *options, *CPU)
    with load(folder) as model:
        expected = model.embed(["query cat", "query dog"], normalize=False)[:, :8]
    assert_close(outcome.column("embedding"), expected)


@pytest.mark.parametrize("long_text", ["truncate", "split"])
def test_a_prefix_stands_in_for_a_prompt_that_the_model_lacks(cli, tiny, long_text):
    command = ["embed", tiny(), "--text", "cat", "--long-text", long_text, *CPU]
    assert "no query prompt, so nothing was added" in cli(*command, "--prompt", "query").err
    outcome = cli(*command, "--prefix", "query: ")
    assert "nothing was added" not in outcome.err
    with load(tiny()) as model:
        assert_close(outcome.column("embedding"), model.embed(["query: cat"]))


def test_options_reach_the_reader(cli, tiny):
    Path("a.json").write_bytes('007\t"кот\n'.encode("cp1251"))
    options = ["--format", "csv", "--encoding", "cp1251", "--delimiter", "tab", "--no-quoting"]
    options += ["--header-line", 0, "--column", 1, "--id-column", 2]
    assert cli("embed", tiny(), "a.json", *options, *CPU).column("id") == ['"кот']


def test_chunks_carry_their_row_and_offsets(cli, tiny):
    Path("a.txt").write_text("cat\n" * 30 + f"\n{LONG}\n")
    options = ["--long-text", "split", "--overlap", 4, "--id-column", "line", *CPU]
    outcome = cli("embed", tiny(), "a.txt", *options)
    with load(tiny()) as model:
        chunks = model.embed_chunks(["cat"] * 30 + [LONG], overlap=4)
    assert outcome.column("row") == chunks.index.tolist()
    assert outcome.column("start") == chunks.start.tolist()
    assert outcome.column("end") == chunks.end.tolist()
    assert outcome.column("id")[-3:] == [32, 32, 32]
    assert_close(outcome.column("embedding"), chunks.vectors)

    cli("embed", tiny(), "a.txt", "-o", "out.parquet", *options)
    table = pq.read_table("out.parquet").to_pydict()
    assert all(table[name] == outcome.column(name) for name in ["row", "id", "start", "end"])


@pytest.mark.parametrize("raw", [False, True])
def test_rerank(cli, tiny, raw):
    folder = tiny(head="reranker")
    with load(folder) as model:
        expected = model.rerank("what cat", TEXTS, raw)
    command = ["rerank", folder, "in.csv", "--query", "what cat", *["--raw"] * raw, *CPU]
    assert_close(cli(*command).column("score"), expected)
    cli(*command, "-o", "out.npy")
    assert_close(np.load("out.npy"), expected)
    cli(*command, "-o", "out.parquet")
    assert_close(pq.read_table("out.parquet")["score"], expected)


def test_classify(cli, tiny):
    folder = tiny(head="classifier")
    with load(folder) as model:
        answers = model.classify(TEXTS)
    expected = [list(answer.values()) for answer in answers]
    command = ["classify", folder, "in.csv", *CPU]
    cli(*command, "-o", "out.parquet")
    for rows in [cli(*command).rows, pq.read_table("out.parquet").to_pylist()]:
        assert [row["label"] for row in rows] == [max(a, key=a.get) for a in answers]
        assert list(rows[0]["probabilities"]) == ["red", "green", "blue"]
        assert_close([list(row["probabilities"].values()) for row in rows], expected)
    assert "The columns are red, green, blue." in cli(*command, "-o", "out.npy").err
    assert_close(np.load("out.npy"), expected)


def test_an_empty_input_gives_an_empty_array(cli, tiny):
    Path("a.txt").touch()
    assert "Embedded 0 texts" in cli("embed", tiny(), "a.txt", "-o", "out.npy", *CPU).err
    assert np.load("out.npy").shape == (0, 64)


def test_the_sample_file_is_embedded(cli, tiny):
    sample = Path(__file__).parents[2] / "examples" / "sample.csv"
    assert len(cli("embed", tiny(), sample, *CPU).rows) == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv: there is no such file; check the path\n"),
        (["Some words."], "no such file; check the path, or give a text as --text"),
        (["in.csv", "--column", "body"], "in.csv, line 1: there is no column 'body'"),
        (["in.jsonl", "--column", "body"], "in.jsonl, line 1: there is no column 'body'"),
        (["in.parquet", "--id-column", "id"], "in.parquet: there is no column 'id'"),
        (["in.csv", "-o", "absent/out.npy"], "create its folder"),
        (["in.csv", "-o", "out.txt"], ".npy, .jsonl or .parquet"),
        (["in.jsonl", "-o", "./in.jsonl"], "it is the input"),
        (["in.csv", "-o", "out.npy", "--id-column", "key"], "cannot hold the ids; use .parquet"),
        (["in.csv", "-o", "out.npy", "--long-text", "split"], "each chunk"),
        (["in.csv", "--overlap", "4"], "add --long-text split"),
        (["in.csv", "--prompt", "query", "--prefix", "a"], "both --prompt and --prefix"),
        (["in.csv", "--text", "a"], "both 'in.csv' and --text"),
        (["--text", "a", "--id-column", "key"], "--text takes no options"),
        (["--text", "caf\udce9"], "--text is not valid UTF-8"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(cli, arguments, message):
    assert message in cli("embed", "./no-model", *arguments).refusal


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("embed", ["--device", "cuda:99"], "cuda:99"),
        ("embed", ["--device", "abacus"], "unknown device"),
        ("embed", [*CPU, "--dimensions", 65], "dimensions"),
        ("embed", [*CPU, "--prompt", "poem"], "no prompt named 'poem'"),
        ("classify", CPU, "cannot classify"),
    ],
)
def test_what_the_model_cannot_do_is_refused(cli, tiny, command, arguments, message):
    assert message in cli(command, tiny(), "in.csv", *arguments).refusal


def test_a_missing_or_cut_off_model_is_refused(cli, editable):
    assert "no-model" in cli("embed", "./no-model", "in.csv", *CPU).refusal
    weights = editable() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert "model.safetensors" in cli("embed", weights.parent, "in.csv", *CPU).refusal


def test_a_result_that_is_not_finite_names_the_input(cli, editable):
    path = editable() / "model.safetensors"
    weights = {name: np.full_like(array, 3e38) for name, array in load_file(path).items()}
    path.unlink()
    save_file(weights, path)
    assert "in.csv" in cli("embed", path.parent, "in.csv", *CPU).refusal


@pytest.mark.parametrize("suffix", [".npy", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("last_row", "message"), [("1,a,b", "the row has 3"), (f"1,{LONG}", "the text has more than")]
)
def test_a_late_bad_row_leaves_the_old_output(cli, tiny, suffix, last_row, message):
    Path("a.csv").write_text("id,text\n" + '1,"a\nb"\n' * 100 + last_row)
    output = Path("results", f"out{suffix}")
    output.parent.mkdir()
    output.write_text("old")
    outcome = cli("embed", tiny(), "a.csv", "-o", output, "--long-text", "refuse", *CPU)
    assert f"a.csv, line 202: {message}" in outcome.refusal
    assert output.read_text() == "old"
    assert list(output.parent.iterdir()) == [output]


def test_messages_show_control_characters_and_markup_as_text(cli):
    shutil.copy("in.csv", "[red]\x1b[2J\n.csv")
    refusal = cli("embed", "./no-model", "[red]\x1b[2J\n.csv", "--column", "[/b]").refusal
    assert r"[red]\x1b[2J\n.csv, line 1: there is no column '[/b]'" in refusal


def test_devices(cli, monkeypatch):
    devices = [
        Device("cpu", "A CPU", "AMX", ("bf16", "fp32"), 3 << 29, (0, 1), 16),
        Device("cuda", "A GPU", "none", (), problem="there is no driver"),
    ]
    monkeypatch.setattr(commands, "list_devices", lambda: devices)
    shown = " ".join(cli("devices").out.split())
    assert shown == (
        "cpu: A CPU matrix units AMX precisions bf16, fp32 memory 1.5 GiB NUMA nodes 0, 1 "
        "threads 16 cuda: A GPU unusable there is no driver"
    )
    cpu, gpu = json.loads(cli("devices", "--json").out)
    assert (cpu["usable"], cpu["memory_bytes"], cpu["numa_nodes"]) == (True, 3 << 29, [0, 1])
    assert (gpu["usable"], gpu["problem"]) == (False, "there is no driver")


def test_version(cli):
    assert cli("--version").out == f"crosslane {crosslane.__version__}\n"


def test_every_flag_is_in_the_manual(cli):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for command in ["embed", "rerank", "classify", "plan", "devices"]:
        words = cli(command, "--help").out.replace(",", " ").split()
        flags = {word.rstrip(".") for word in words if word.startswith("--")}
        assert {flag for flag in flags if flag not in manual} == set()
