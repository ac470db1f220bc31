"""The tokenizing suite, on a toy. Its figures mean nothing at this size."""

import pytest

from benchmarks.models import Checkpoint
from benchmarks.options import parse
from benchmarks.preemption.bulk import DOUBTFUL_START
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.tokenizing import OURS, Series
from crosslane.architectures import build_encoder
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.packing import Packer
from crosslane.engine.tokenizing import OverLimit


def run(folder, tmp_path):
    options, report = parse(["tokenizing", "--seconds", "0.001"]), Report({}, None)
    series = Series(options, Launcher(tmp_path, 300, {}), report, False, texts=4)
    series.run(options.suites, {"small": Checkpoint(folder, "toy", tmp_path)})
    return report.figures


def test_every_figure_is_measured(tiny, tmp_path):
    figures = run(tiny("bert"), tmp_path).values()
    assert [(figure.problem, figure.cost > 0) for figure in figures] == [(None, True)] * 15


def test_wrong_ids_are_caught(tiny, tmp_path, monkeypatch):
    pack = Packer.pack_pairs
    monkeypatch.setattr(Packer, "pack_pairs", lambda self, texts, ids: pack(self, texts, ids[::-1]))
    wrong = [key for key, figure in run(tiny("bert"), tmp_path).items() if figure.problem]
    assert wrong == [("tokenizing, pairs", "small", OURS)]


def test_the_texts_that_preemption_means_for_a_helper_are_handed_over_whole(tiny):
    _, signature = build_encoder(open_checkpoint(tiny("bert"), None))
    packer = Packer(signature.tokenization, None).limited(100)
    packer.pack_texts(["the cat " * 20])
    with pytest.raises(OverLimit):
        packer.pack_texts([DOUBTFUL_START + "the cat " * 20])
