import json

import pytest

from benchmarks import BenchmarkError
from benchmarks.pipeline import bulk, router, targets
from benchmarks.pipeline.contended import switch_delay
from benchmarks.pipeline.hog import Mark, teraflops
from benchmarks.pipeline.spans import busy_seconds, device_spans
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Unit
from crosslane.engine.survey import Row


def test_the_cost_model_is_judged_on_uncalibrated_sizes_and_the_router_on_all():
    figures = router.summarize(
        [
            Row(16, {"cpu": 9.0, "gpu": 9.0}, {"cpu": 1.0, "gpu": 2.0}, 1.5, "gpu"),
            Row(24, {"cpu": 1.1, "gpu": 1.6}, {"cpu": 1.0, "gpu": 2.0}, 1.0, "cpu"),
            Row(750, {"cpu": 99.0, "gpu": 2.8}, {"gpu": 2.0}, 2.2, "gpu"),
            Row(3000, {"cpu": 99.0, "gpu": 99.0}, {}, None, "gpu"),
        ]
    )
    assert {name: figure.cost for name, figure in figures.items()} == pytest.approx(
        {
            targets.MODEL_ERROR: 0.2,
            "cost model, cpu": 0.1,
            "cost model, gpu": 0.3,
            targets.ROUTER_LOSS: 0.5,
        }
    )
    assert "at 16 tokens" in figures[targets.ROUTER_LOSS].setting
    assert "NOT TIMED at [3000]" in figures[targets.ROUTER_LOSS].setting


def test_a_survey_that_timed_nothing_is_an_error():
    with pytest.raises(BenchmarkError, match="--seconds"):
        router.summarize([Row(24, {"cpu": 9.0}, {}, None, "cpu")])


def test_no_uncalibrated_size_is_a_power_of_two():
    assert all(size.bit_count() > 1 for size in router.UNCALIBRATED)


def test_the_stream_is_distinct_and_mixed():
    batch = bulk.stream(2**14, words=1000)
    assert batch.token_count == 2**14
    assert batch.distinct()[1] is None
    assert len(set(batch.lengths)) > 20
    assert batch.tokens[2].tolist() == [at for length in batch.lengths for at in range(length)]


def test_only_the_callers_batches_on_a_device_count_as_its_compute():
    def name(text, **place):
        return {"ph": "M", "args": {"name": text}, **place}

    def span(pid, tid, start, requests=1):
        facts = {"plan": "any", "requests": requests}
        return {"ph": "X", "pid": pid, "tid": tid, "ts": start, "dur": 250_000, "args": facts}

    events = [
        *(name("devices", pid=1), name("host threads", pid=2)),
        *(name("cuda:0", pid=1, tid=10), name("cpu", pid=1, tid=11), name("cuda:0", pid=2, tid=12)),
        *(span(1, 10, 2e6), span(1, 10, 0), span(1, 10, 3e6, requests=0)),
        *(span(1, 11, 1e6), span(2, 12, 0)),
    ]
    spans = device_spans(events, origin=5)
    assert [span.start for span in spans] == [5, 6, 7]
    assert busy_seconds(spans, "cuda:0") == 0.5


def test_a_switch_is_the_start_of_the_first_long_streak():
    routes = list(enumerate([True] * 5 + [False] * 3 + [True] + [False] * 12))
    assert switch_delay(routes, 2, 100, to_gpu=False) == 7
    assert switch_delay(routes, 2, 12, to_gpu=False) is None
    assert switch_delay(routes, 0, 100, to_gpu=True) is None


def test_the_hogs_rate_is_taken_between_two_marks():
    assert teraflops(Mark(1.0, 10**12), Mark(3.0, 7 * 10**12)) == 3


@pytest.mark.parametrize(("share", "outcome"), [(0.96, "met"), (0.94, "missed")])
def test_a_floor_is_reported_in_its_own_unit(tmp_path, capsys, share, outcome):
    report = Report({"cpu": "any"}, path := tmp_path / "figures.json")
    figures = {Key("pipeline-bulk", "small", targets.GPU_SHARE): Figure(share, Unit.SHARE)}
    report.add(figures, targets.targets("pipeline-bulk", "small"), [("a", "b")])
    report.finish()
    assert f"{share:.1%}   >= 95.0%  {outcome}" in capsys.readouterr().out
    saved = json.loads(path.read_text())
    assert saved["targets"][0]["outcome"] == outcome
    assert saved["tables"] == {"pipeline-bulk: small": [["a", "b"]]}
