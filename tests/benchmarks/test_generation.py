"""The generation suites, run whole on a tiny model. Their figures mean nothing at this size."""

import pytest

from benchmarks.generation import decoders
from benchmarks.generation.contestants import Prompts
from benchmarks.generation.converting import convert
from benchmarks.generation.series import Series, allowed, best
from benchmarks.models import Checkpoint
from benchmarks.options import parse
from benchmarks.processes import Launcher
from benchmarks.report import Report
from benchmarks.results import Figure
from tests.tiny_decoders import save_decoder

SMALL = [
    "--tokens",
    "4",
    "--sequences",
    "2",
    "--rounds",
    "1",
    "--seconds",
    "0.01",
    "--threads",
    "1",
]


def run(tmp_path, *arguments, found=()):
    path = convert(save_decoder(tmp_path / "model"), tmp_path / "tiny.gguf", "qwen2", "Q8_0")
    options = parse([*arguments, *SMALL, "--decoders", str(path), "--cache", str(tmp_path)])
    report = Report({}, None)
    Series(options, Launcher(tmp_path, 120, {}), report, False).run(options.suites, dict(found))
    return {(key.work, key.contestant): figure for key, figure in report.figures.items()}


def test_every_figure_is_measured(tiny, tmp_path):
    found = {"small": Checkpoint(tiny(), "random", tmp_path)}
    figures = run(tmp_path, "generation", "--kernels", "avx2", found=found)
    assert {key: figure.problem for key, figure in figures.items() if figure.problem} == {}
    assert all(figure.cost is not None for figure in figures.values())
    assert len(figures) == 22
    assert len(figures["generation, decode", "llama.cpp"].trials) == 2


def test_a_failure_stands_in_place_of_its_figures(tmp_path):
    figures = run(tmp_path, "generation-batch", "--kernels", "neon9")
    assert ["has no neon9" in figure.problem for figure in figures.values()] == [True, True]


def test_the_best_setting_that_ran_counts():
    on, off, broken = Figure(2.0, setting="on"), Figure(1.0, setting="off"), Figure(problem="no")
    assert best([on, off, broken]).setting == "off"
    assert best([broken, on]).trials == {"0": "no", "on": 2.0}
    assert best([broken, broken]).problem == "no"


def test_online_work_may_slow_by_a_tenth_or_by_a_fixed_time():
    assert (allowed(0.1), allowed(0.001)) == pytest.approx((0.11, 0.0013))


def test_the_random_model_is_made_once_and_its_prompts_differ(tmp_path, monkeypatch):
    source = save_decoder(tmp_path / "tokenizer")
    shape = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    monkeypatch.setattr(decoders, "LLAMA_1B", decoders.LLAMA_1B | shape)
    monkeypatch.setattr(decoders, "_download", lambda *_: source)
    whole, small = (decoders.find_decoder(name, tmp_path) for name in ("1b-bf16", "1b-q4_0"))
    assert (whole.vocabulary, whole.cached_width) == (512, 1024)
    assert (whole.folder / "model.safetensors").exists()
    assert small.folder is None
    assert small.size < whole.size / 2
    monkeypatch.setattr(decoders, "_download", None)
    assert decoders.find_decoder("1b-q4_0", tmp_path) == small
    prompts = Prompts(small)
    assert prompts(8) != prompts(8)
