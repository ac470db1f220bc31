"""When a stopped job goes on, and when it is refused."""

import json
import os
import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from crosslane.jobs.workers import Local
from tests.cli.bulk import (
    CPU,
    LONG,
    SUFFIXES,
    assert_same,
    hidden,
    read_rows,
    saved_texts,
    state_file,
    write_corpus,
)

STATE = state_file("out.jsonl")


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def run(cli, tiny, stop_after):
    write_corpus("in/a.jsonl", 40)
    write_corpus("in/b.jsonl", 40, seed=1)

    def run(*more, model=None, source="in", output="out.jsonl"):
        return cli("embed", model or tiny(), source, "--id-column", "id", "-o", output, *CPU, *more)

    return run


@pytest.fixture
def stopped(run, stop_after):
    stop_after(2)
    assert run().status == 143
    return run


@pytest.mark.parametrize("seed", range(9))
def test_any_saved_point_gives_the_uninterrupted_output(cli, tiny, stop_after, monkeypatch, seed):
    chance, suffix = random.Random(seed), SUFFIXES[seed % 3]
    for number in range(4):
        write_corpus(f"in/{number}.jsonl", chance.choice([0, 1, 30, 60]), True, seed + number)
    write_corpus("in/last.jsonl", 150, True, seed)
    options = [] if suffix == ".npy" else ["--id-column", "id"]
    options += ["--long-text", "split" if options and seed > 5 else "refuse"]
    command = ["embed", tiny(), "in", *options, *CPU]
    whole = cli(*command, "-o", f"whole{suffix}", "--rejects", "whole.bad")
    command += ["-o", f"out{suffix}", "--rejects", "out.bad"]
    done = 0
    for _ in range(3):
        stop_after(chance.randint(1, 3))
        assert cli(*command).status == 143
        assert done < (done := saved_texts(f"out{suffix}"))
        for name in ["output", "rejects", "footers"]:  # as a kill may leave them
            with state_file(f"out{suffix}").with_name(name).open("ab") as file:
                file.write(chance.randbytes(chance.randrange(99_000)))
    asked, call = set(), Local.__call__
    monkeypatch.setattr(Local, "__call__", lambda *a: asked.update(a[1]) or call(*a))
    resumed = cli(*command)
    assert_same(f"out{suffix}", f"whole{suffix}")
    assert Path("out.bad").read_text() == Path("whole.bad").read_text()
    assert (
        len(asked)
        <= sum(len(path.read_text().splitlines()) for path in Path("in").iterdir()) - done
    )
    assert resumed.err.splitlines()[-1].split("(")[0] == whole.err.splitlines()[-1].split("(")[0]
    assert hidden() == []


def test_row_groups_of_several_runs_can_each_be_read_alone(run, stop_after):
    stop_after(2)
    run(output="out.parquet")
    run(output="out.parquet")
    file = pq.ParquetFile("out.parquet")
    assert file.num_row_groups > 3
    last = file.read_row_group(file.num_row_groups - 1, ["row", "id"]).to_pylist()
    assert (file.metadata.num_rows, last[-1]) == (80, {"row": 79, "id": "d39"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: edit("in/a.jsonl", '"d1"', '"e1"'), "the input in/a.jsonl has changed"),
        (lambda: edit("in/b.jsonl", '"d39"', '"e39"'), "the input in/b.jsonl has changed"),
        (lambda: write_corpus("in/c.jsonl", 1), "the input in/c.jsonl is new"),
        (lambda: Path("in/b.jsonl").unlink(), "the input in/b.jsonl is gone"),
        (lambda: STATE.write_text('{"version": 2}'), "a newer crosslane saved it (format 2"),
        (lambda: STATE.write_text('{"version": 1'), "state.json is damaged"),
        (lambda: os.truncate(STATE.with_name("output"), 10), "output is damaged"),
    ],
)
def test_changed_files_are_refused_until_a_restart(stopped, change, message):
    change()
    for _ in range(2):
        refusal = stopped().refusal
        assert message in refusal
        assert "add --restart" in refusal
    assert "Resumed" not in stopped("--restart").err
    stopped(output="whole.jsonl")
    assert_same("out.jsonl", "whole.jsonl")
    assert hidden() == []


def test_other_options_or_models_are_refused_and_cost_nothing(stopped, tiny, editable):
    for more, message in [
        (["--dimensions", 8], "--dimensions was not given, and is now 8"),
        (["--no-normalize"], "--normalize was not given, and is now off"),
        (["--prefix", "a"], "--prefix was"),
        (["--long-text", "split"], "--long-text was 'truncate', and is now 'split'"),
        (["--encoding", "cp1252"], "--encoding was"),
        (["--precision", "int8"], "the precision was fp32, and is now int8"),
        (["--restart", "--dimensions", 999], "dimensions must be"),
    ]:
        assert message in stopped(*more).refusal
    assert "the model has changed" in stopped(model=tiny("roberta")).refusal
    assert "the input was a folder" in stopped(source="in/a.jsonl").refusal

    shutil.copytree("in", "moved", copy_function=shutil.copy)
    outcome = stopped("--threads", 2, "--rejects", "bad", model=editable(), source="moved")
    assert "Resumed after" in outcome.err


def test_rejects_cannot_be_dropped_once_there_are_some(run, stop_after):
    edit("in/a.jsonl", '"d1",', "")
    stop_after(1)
    run("--rejects", "first")
    assert "--rejects is now not given" in run().refusal
    run("--rejects", "second")
    assert [reject["line"] for reject in read_rows("second")] == [2]


@pytest.mark.parametrize("way_out", ["mend", "reject", "truncate", "meddle"])
def test_after_a_bad_row(run, way_out):
    good = Path("in/b.jsonl").read_text()
    Path("in/b.jsonl").write_text(good + json.dumps({"id": "x", "text": LONG}))
    refuse = ["--long-text", "refuse"]
    for _ in range(2):
        warning, error = run(*refuse).err.splitlines()
        assert "mend the row or add --rejects" in warning
        assert "in/b.jsonl, line 41: the text has more" in error
    if way_out == "meddle":
        edit("in/a.jsonl", '"d1"', '"e1"')
        assert "has changed within the" in run(*refuse).refusal
        return
    if way_out == "mend":
        edit("in/b.jsonl", LONG, "cat")
    more = {"mend": refuse, "reject": [*refuse, "--rejects", "bad"], "truncate": []}[way_out]
    assert "Resumed after" in run(*more).err
    run(*more, output="whole.jsonl")
    assert_same("out.jsonl", "whole.jsonl")


def test_a_state_that_outlived_its_output_is_ignored(stopped):
    STATE.with_name("output").rename("out.jsonl")
    assert "Resumed" not in stopped().err
    assert (len(read_rows("out.jsonl")), hidden()) == (80, [])


def test_a_failed_check_leaves_nothing(run):
    assert "dimensions" in run("--dimensions", 999, "--rejects", "bad").refusal
    assert [path.name for path in Path().iterdir()] == ["in"]


@pytest.mark.parametrize("head", ["reranker", "classifier"])
def test_scoring_resumes_too(cli, tiny, stop_after, head):
    write_corpus("in.jsonl", 60, True)
    command = ["rerank", "--query", "cat"] if head == "reranker" else ["classify"]
    command += [tiny(head=head), "in.jsonl", "--rejects", "bad", *CPU, "-o"]
    cli(*command, "whole.npy")
    stop_after(2)
    cli(*command, "out.npy")
    assert "Resumed after" in cli(*command, "out.npy").err
    assert_same("out.npy", "whole.npy")
