"""The vision suites, on a toy. Their figures mean nothing at this size."""

from benchmarks.options import parse
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.vision.series import Series


def run(tmp_path, suite, *arguments):
    options = parse(["--seconds", "0.01", "--rounds", "1", "--cache", str(tmp_path), *arguments])
    report = Report({}, None)
    Series(options, Launcher(tmp_path, 300, {}), report, False, ["toy-resnet"], 4).run([suite], {})
    report.finish()
    return list(report.figures.values())


def test_every_figure_is_measured_and_checked(tmp_path):
    figures = run(tmp_path, "vision-cpu", "--only", "crosslane", "--targets", "avx2")
    assert [figure.problem for figure in figures] == [None] * 4
    assert all(figure.cost > 0 and figure.cosine > 0.99999 for figure in figures)


def test_with_no_gpu_its_targets_are_not_measured(tmp_path, capsys):
    assert {figure.problem for figure in run(tmp_path, "vision-gpu")} == {"nvidia-smi finds no GPU"}
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if ">=" in line]
    assert [line[-3:] for line in lines] == [
        [bound, "not", "measured"] for bound in ("3.00x", "0.95x")
    ]
