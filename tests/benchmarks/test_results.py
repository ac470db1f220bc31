import json

import numpy as np
import pytest

from benchmarks import BenchmarkError
from benchmarks.contestants.exports import require_ops
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Rule, Target, verify

OURS, FAST, SLOW = (Key("work", "small", name) for name in ("ours", "fast", "slow"))
FIGURES = {OURS: Figure(1.0), FAST: Figure(3.0), SLOW: Figure(9.0)}


@pytest.mark.parametrize(
    ("target", "outcome", "value"),
    [
        (Target(OURS, Rule.SPEEDUP, 3.0, (SLOW, FAST)), "met", 3.0),
        (Target(OURS, Rule.SPEEDUP, 4.0, (SLOW, FAST)), "missed", 3.0),
        (Target(SLOW, Rule.GROWTH, 11.0, (OURS,)), "met", 9.0),
        (Target(SLOW, Rule.GROWTH, 1.1, (OURS,)), "missed", 9.0),
        (Target(FAST, Rule.CEILING, 3.5), "met", 3.0),
        (Target(FAST, Rule.CEILING, 2.5), "missed", 3.0),
    ],
)
def test_a_target_is_judged_against_the_best_rival(target, outcome, value):
    verdict = target.judge(FIGURES)
    assert (verdict.outcome, verdict.value) == (outcome, value)


def test_a_failed_contestant_never_helps_to_meet_a_target():
    target = Target(OURS, Rule.SPEEDUP, 4.0, (SLOW, FAST))
    assert target.judge(FIGURES | {FAST: Figure(problem="crashed")}).outcome == "incomplete"
    assert target.judge(FIGURES | {OURS: Figure(0.1, problem="wrong")}).outcome == "not measured"
    assert target.judge({OURS: Figure(1.0)}).outcome == "not measured"


def test_wrong_vectors_are_caught_even_when_all_lie_close_together():
    reference = (1 + 0.01 * np.random.default_rng(0).standard_normal((4, 64))).astype(np.float32)
    reference /= np.linalg.norm(reference, axis=1, keepdims=True)
    assert verify(reference, reference, "fp32") == (pytest.approx(1), None)
    assert "another text" in verify(reference[::-1], reference, "int8")[1]
    assert "below" in verify(-reference, reference, "int8")[1]
    assert "unit length" in verify(2 * reference, reference, "fp32")[1]
    assert "finite" in verify(reference * np.nan, reference, "fp32")[1]
    assert "shape" in verify(reference[1:], reference, "fp32")[1]


def test_an_unfused_graph_is_refused():
    with pytest.raises(BenchmarkError, match=r"it has 1 of 2 Attention$"):
        require_ops(["Attention", "BiasGelu"], {"Attention": 2, "BiasGelu": 1})


def test_figures_and_failures_are_shown_and_saved_as_they_come(tmp_path, capsys):
    path = tmp_path / "figures.json"
    report = Report({"cpu": "a CPU"}, path)
    figures = FIGURES | {FAST: Figure(problem="not installed")}
    report.add(figures, [Target(OURS, Rule.SPEEDUP, 4.0, (SLOW, FAST))])
    saved = json.loads(path.read_text())
    assert [figure["cost"] for figure in saved["figures"]] == [1.0, None, 9.0]
    assert saved["targets"][0]["outcome"] == "incomplete"
    report.finish()
    shown = capsys.readouterr().out
    assert "FAILED: not installed" in shown
    assert "9.00x   >= 4.00x  incomplete  slow" in shown
