"""`crosslane plan`, from the command line to its files."""

import json
import sys
from pathlib import Path

import pytest

from crosslane.cli import plan
from crosslane.errors import DeviceError

CPU = ["--device", "cpu", "--threads", "1"]


def report(outcome):
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out)


def assert_every_plan_was_timed(content, gpu):
    assert content["plans"] == ["cpu", gpu, f"cpu+{gpu}", f"{gpu}+cpu"]
    assert [row["tokens"] for row in content["rows"]] == [8, 70]
    for row in content["rows"]:
        assert min(*row["predicted"].values(), *row["measured"].values(), row["routed"]) > 0
        assert row["choice"] in content["plans"]
    assert content["median_error"] >= 0
    assert content["gpu_lead"] is not None


def test_two_devices_give_four_plans(cli, tiny):
    options = ["--device", "cpu,reference", "--threads", 1, "--sizes", "70,8", "--trace", "t.json"]
    assert_every_plan_was_timed(report(cli("plan", tiny(), "--json", *options)), "reference")
    events = json.loads(Path("t.json").read_text())
    assert "reference+cpu" in {event["args"].get("plan") for event in events}


@pytest.mark.gpu
def test_a_gpu_gives_four_plans(cli, tiny):
    options = ["--device", "cpu,cuda", "--sizes", "8,70", "--plot", "a.png"]
    outcome = cli("plan", tiny(), "--json", *options)
    assert outcome.status == 0, outcome.err
    assert_every_plan_was_timed(json.loads(outcome.out), "cuda:0")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_a_lone_cpu_gives_a_report_and_a_plot(cli, tiny, name, start):
    outcome = cli("plan", tiny(), "--sizes", 8, "--plot", name, *CPU)
    assert (outcome.status, outcome.err) == (0, "")
    assert "there is one plan" in outcome.out
    assert "router" not in outcome.out
    assert Path(name).read_bytes().startswith(start)
    assert list(Path().iterdir()) == [Path(name)]


def test_a_plan_that_would_take_too_long_is_not_run(cli, tiny, monkeypatch):
    monkeypatch.setattr(plan, "_LONGEST", 0.0)
    content = report(cli("plan", tiny(), "--sizes", 8, "--json", *CPU))
    (row,) = content["rows"]
    assert (row["measured"], row["routed"], content["median_error"]) == ({"cpu": None}, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes", "8,lots"], "--sizes takes batch sizes from 1 to 1048576, not 'lots'"),
        (["--plot", "a.jpg"], ".png, .svg or .pdf"),
        (["--plot", "absent/a.png"], "create its folder"),
        (["--plot", "folder.png"], "name a file"),
        (["--plot", "a.png", "--trace", "./a.png"], "it is the plot"),
        (["--plot", "a.png", "--trace", "absent/t.json"], "create its folder"),
        (["--plot", "a.png", "--gpu-memory", "lots"], "--gpu-memory must be a size"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(cli, arguments, message):
    Path("folder.png").mkdir()
    assert message in cli("plan", "./no-model", *arguments).refusal
    assert list(Path().iterdir()) == [Path("folder.png")]


def test_a_plot_without_matplotlib_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert ".[plot]" in cli("plan", "./no-model", "--plot", "a.png").refusal
    assert list(Path().iterdir()) == []


def test_a_failure_leaves_the_old_files(cli, tiny, monkeypatch):
    def fail(*_):
        raise DeviceError("the device is gone")

    monkeypatch.setattr(plan, "survey", fail)
    for name in ["a.png", "t.json"]:
        Path(name).write_text("old")
    assert "is gone" in cli("plan", tiny(), "--plot", "a.png", "--trace", "t.json", *CPU).refusal
    assert [path.read_text() for path in Path().iterdir()] == ["old", "old"]
