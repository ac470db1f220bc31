"""The kernel benchmark at tiny sizes. No figure's value is looked at."""

import json
import os
import signal

import pytest
import torch

pytest.importorskip("matplotlib")

from benchmarks import BenchmarkError
from benchmarks.kernels import __main__ as command
from benchmarks.kernels import clock, series
from benchmarks.kernels.records import COPY, MULTIPLY, OURS, Roofline, Work
from benchmarks.results import Figure


class Faulty(clock.Clock):
    def measure(self, work, contestant, *rest):
        if (work.name, contestant) == ("mish backward", OURS):
            os.kill(os.getpid(), signal.SIGKILL)
        if (work.name, contestant) == ("sum", OURS):
            self._cases[work.name].contestants[OURS] = lambda x: x[1:].sum()
        return super().measure(work, contestant, *rest)


def run(folder, *arguments):
    paths = "--json", folder / "r.json", "--plot", folder / "r.png", "--logs", folder
    status = command.main(["--small", *map(str, paths), *arguments])
    return status, json.loads((folder / "r.json").read_text())


def test_a_wrong_row_and_a_crash_lose_no_other_row(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(series, "_RUNNER", "tests.own_kernels.test_benchmark:Faulty")
    status, results = run(tmp_path, "--device", "cpu")
    problems = {f["work"]: f["problem"] for f in results["figures"] if not f["cost"]}
    assert (status, [*problems]) == (1, ["kernels-cpu, sum", "kernels-cpu, mish backward"])
    assert "wrong result" in problems["kernels-cpu, sum"]
    assert "status -9" in problems["kernels-cpu, mish backward"]
    assert results["figures"][-1]["work"].startswith("kernels-cpu, conv")
    assert [target["bound"] for target in results["targets"]] == [1.7, 1.7]
    assert "of the roofline" in capsys.readouterr().out
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_a_gpus_targets_are_judged_against_the_best_copy_and_the_best_pair(monkeypatch, tmp_path):
    seconds = {"slow": 4, "copy": 1, "gemm": 1, "a, two kernels": 3, "b, two kernels": 2, OURS: 1.6}
    works = [
        Work(COPY, "", ("slow", "copy"), 100, 0),
        Work(MULTIPLY, "", ("gemm",), 1, 1000),
        Work("fused", "", ("a, two kernels", "b, two kernels", OURS), 150, 0),
    ]
    monkeypatch.setattr(series._Bench, "start", lambda _: ("a GPU", works))
    monkeypatch.setattr(series._Bench, "measure", lambda _, work, name: Figure(seconds[name]))
    status, results = run(tmp_path, "--device", "cuda")
    verdicts = [(target["value"], target["outcome"]) for target in results["targets"]]
    assert (status, verdicts) == (0, [(2 / 1.6, "missed"), (1.5 / 1.6, "met")])


def test_work_is_held_to_the_roof_that_binds_it():
    roofline = Roofline(bandwidth=10, rate=100)
    assert roofline.least_seconds(Work("", "", (), bytes=50, flops=100)) == 5
    assert roofline.least_seconds(Work("", "", (), bytes=50, flops=900)) == 9


def test_a_result_that_is_not_finite_is_wrong():
    with pytest.raises(BenchmarkError, match="wrong result"):
        clock._check(torch.tensor([1.0, torch.nan]), torch.ones(2))


@pytest.mark.gpu
def test_the_ladder_is_timed_in_graphs(tmp_path):
    pytest.importorskip("cuda.core")
    status, results = run(tmp_path, "--device", "cuda", "--only", "ladder")
    assert status == 0
    assert [f["contestant"] for f in results["figures"][-3:]] == ["naive", "tiled", "Tensor Core"]
