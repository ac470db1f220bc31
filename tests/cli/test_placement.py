"""The flags that place and trace a job, and what is said of the devices."""

import json
import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from crosslane.backends import reference
from crosslane.cli import loading
from crosslane.errors import DeviceError

CPU = ["--device", "cpu", "--precision", "fp32", "--threads", "1"]
BOTH = ["--device", "cpu,reference", "--precision", "fp32", "--threads", "1"]


@pytest.fixture(params=["embed", "rerank", "classify"])
def job(request, tiny):
    head = {"embed": "embedder", "rerank": "reranker", "classify": "classifier"}[request.param]
    query = ["--query", "cat"] if request.param == "rerank" else []
    return [request.param, tiny(head=head), *query, "--text", "the cat", "--text", "a dog"]


@pytest.mark.parametrize(
    ("plan", "devices"),
    [
        ("cpu", "cpu in fp32"),
        ("gpu", "reference in fp32"),
        ("cpu+gpu", "reference in fp32 and cpu in fp32"),
        ("reference+cpu", "reference in fp32 and cpu in fp32"),
    ],
)
def test_a_forced_plan_gives_the_same_results_on_its_devices(cli, job, plan, devices):
    cli(*job, *CPU, "-o", "want.npy")
    assert f"2 texts on {devices} (" in cli(*job, *BOTH, "--plan", plan, "-o", "got.npy").err
    np.testing.assert_allclose(np.load("got.npy"), np.load("want.npy"), atol=1e-4)


def test_a_plan_that_the_devices_lack_is_refused(cli, tiny):
    refusal = cli("embed", tiny(), "--text", "cat", "--plan", "gpu", *CPU).refusal
    assert "no plan 'gpu' on these devices; use one of auto, cpu" in refusal


def test_a_lane_that_fails_is_warned_of_and_named_in_the_summary(cli, tiny, monkeypatch):
    def fail(*_):
        raise DeviceError("it is \x1b[2Jgone")

    monkeypatch.setattr(reference._ReferenceLane, "_forward", fail)
    handlers = list(logging.getLogger("crosslane").handlers)
    outcome = cli("embed", tiny(), "--text", "cat", "--plan", "gpu", *BOTH)
    assert len(outcome.rows) == 1
    warning, failure, summary = outcome.err.splitlines()
    assert warning.startswith("warning: the plan reference is out of use")
    assert warning.endswith(r"it is \x1b[2Jgone")
    assert failure.startswith("The reference lane failed")
    assert summary.startswith("Embedded 1 text on cpu in fp32 (")
    assert logging.getLogger("crosslane").handlers == handlers


@pytest.mark.filterwarnings("default")
def test_a_gap_in_the_cache_is_warned_of_in_one_line(cli, tiny, tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = shutil.copytree(tiny(), tmp_path / "hub/models--someone--tiny/snapshots" / commit)
    (snapshot / "sentence_bert_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = warnings.showwarning
    outcome = cli("embed", "someone/tiny", "--revision", commit, "--text", "cat", *CPU)
    assert len(outcome.rows) == 1
    *lines, _ = outcome.err.splitlines()
    assert "sentence_bert_config.json of someone/tiny" in outcome.err
    assert all(line.startswith("warning: the cache lacks ") for line in lines)
    assert warnings.showwarning is before


def test_the_memory_budget_reaches_the_engine(cli, job, monkeypatch):
    budgets = []
    monkeypatch.setattr(loading, "configure", lambda gpu_memory: budgets.append(gpu_memory))
    assert cli(*job, *CPU, "--gpu-memory", "1.5GiB").rows
    assert budgets == [3 << 29]
    assert "--gpu-memory must be a size" in cli(*job, "--gpu-memory", "4").refusal


def test_a_trace_shows_the_batches(cli, job):
    assert cli(*job, *CPU, "--trace", "t.json").rows
    assert "compute on cpu" in {event["name"] for event in json.loads(Path("t.json").read_text())}
    assert list(Path().iterdir()) == [Path("t.json")]


@pytest.mark.parametrize(
    ("trace", "output", "message"),
    [
        ("./in.txt", "new.npy", "it is the input"),
        ("soft-in", "new.npy", "it is the input"),
        ("hard-in", "new.npy", "it is the input"),
        ("./new.npy", "new.npy", "it is the output"),
        ("soft-new", "new.npy", "it is the output"),
        ("hard-old", "old.npy", "it is the output"),
        ("absent/t.json", "old.npy", "create its folder"),
        (".", "old.npy", "name a file"),
        ("-", "old.npy", "--trace needs the name of a file"),
        ("old.npy", "new.npy", "no-model"),
    ],
)
def test_a_trace_harms_no_other_file(cli, trace, output, message):
    for name in ["in.txt", "old.npy"]:
        Path(name).write_text("cat\n")
    Path("soft-in").symlink_to("in.txt")
    Path("soft-new").symlink_to("new.npy")
    Path("hard-in").hardlink_to("in.txt")
    Path("hard-old").hardlink_to("old.npy")
    before = set(Path().iterdir())
    assert message in cli("embed", "./no-model", "in.txt", "-o", output, "--trace", trace).refusal
    assert set(Path().iterdir()) == before
    assert {path.read_text() for path in before if path.exists()} == {"cat\n"}
