import json
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import BenchmarkError
from benchmarks.options import parse
from benchmarks.preemption import picture
from benchmarks.preemption.lineups import ALONE, IDLE, MECHANISM_ROWS, lineup
from benchmarks.preemption.records import Record, summarize, summarize_switches
from benchmarks.preemption.rounds import SETTLING, Asked, Worked
from benchmarks.preemption.series import arrivals
from benchmarks.preemption.server import new_samples
from benchmarks.preemption.switching import switch
from benchmarks.report import Report
from benchmarks.results import Figure
from benchmarks.suites import MECHANISMS

GATE, FORCED = MECHANISM_ROWS["gate"].name, MECHANISM_ROWS["forced"].name


def record(ms=None, rate=None, losses=(), problem=None):
    asked = ms and Asked(
        np.full(9, ms / 1e3), np.zeros(9), (0, 1), Figure(), Counter(gpu=9), 9, 0.01, [2e-4]
    )
    worked = rate and Worked(0, [(1, rate)], Figure(problem=problem), list(losses))
    (made := Record()).add(asked, worked, (0, 1))
    return made


def summary(suite, records, *arguments):
    chosen = lineup(suite, parse(list(arguments)))
    return summarize(chosen, {row.name: records.get(row.name, Record()) for row in chosen.rows})


def outcomes(figures, targets, _table):
    return {target.ours.contestant: target.judge(figures).outcome for target in targets}


def test_a_batch_that_crosses_an_edge_of_the_window_counts_in_part():
    worked = Worked(10, [(12, 100), (11, 100), (14, 100)])
    assert worked.within((10.5, 13)) == pytest.approx((200, 2.5))


def test_a_job_that_ended_before_the_queries_did_is_no_measurement():
    with pytest.raises(BenchmarkError, match="did not run"):
        Worked(10, [(11, 100)]).within((10, 12))


def test_the_timed_arrivals_follow_the_settling_ones():
    schedule = arrivals(100, 500, seed=0)
    assert schedule == sorted(schedule)
    assert sum(at > SETTLING for at in schedule) == 500 < len(schedule)


def test_new_samples_are_found_in_a_ring_that_has_wrapped():
    assert new_samples([1, 2], [1, 2, 3]) == [3]
    assert new_samples([1, 2], [4, 2, 3]) == [4, 3]


def test_every_mechanism_can_be_chosen_and_no_other(capsys):
    assert {*MECHANISMS} == {*MECHANISM_ROWS, "switch"}
    with pytest.raises(SystemExit):
        parse(["--mechanisms", "gate,luck"])
    assert "no mechanism luck" in capsys.readouterr().err


def test_the_gated_rows_are_held_to_the_idle_tail_and_the_rate_alone():
    records = {IDLE: record(1.0), ALONE: record(rate=100)}
    records |= {GATE: record(1.25, 87), FORCED: record(1.35, 89)}
    records[helper := MECHANISM_ROWS["helper"].name] = record(1.25, 89)
    assert outcomes(*summary("preemption-gpu", records)) == {
        f"{GATE}: p99 over idle": "met",
        f"{GATE}: rate kept": "missed",
        f"{FORCED}: p99 over idle": "missed",
        f"{FORCED}: rate kept": "met",
        f"{helper}: p99 over idle": "met",
        f"{helper}: rate kept": "met",
        "time to yield: p99": "met",
    }


def test_a_wrong_row_meets_nothing_and_spares_the_others():
    records = {IDLE: record(1.0), ALONE: record(rate=100), FORCED: record(1.0, 99)}
    records[GATE] = record(1.0, 99, problem="wrong vectors")
    results = outcomes(*summary("preemption-gpu", records))
    assert results[f"{GATE}: p99 over idle"] == results[f"{GATE}: rate kept"] == "not measured"
    assert results[f"{FORCED}: rate kept"] == "met"


@pytest.mark.parametrize(("last", "outcome"), [(0.5, "met"), (0.5001, "missed")])
def test_a_guests_losses_must_equal_those_of_a_run_alone(last, outcome):
    records = {IDLE: record(1.0), "eager, alone": record(rate=20, losses=[0.7, 0.5, 0.4])}
    records["eager, a guest"] = record(1.1, 18, [0.7, last])
    results = outcomes(*summary("preemption-guest", records, "--guests", "eager"))
    assert results["eager, a guest: equal losses"] == outcome


def test_ten_jobs_must_switch_as_fast_as_one():
    results = {"one": ([(1e-4, 1e-4)], Figure()), "ten": ([(4e-4, 1e-4)], Figure())}
    assert outcomes(*summarize_switches("any", "base", results)) == {
        "one: p99": "met",
        "ten: p99": "met",
        "ten: p50": "missed",
    }


class Gpu:
    """A page, a marker and a clock, in microseconds. The marker flicks before the stream stops."""

    def __init__(self, stops_after):
        self.now, self.stops_after, self.lowered = 0, stops_after, None

    def clock(self):
        self.now += 1
        return self.now / 1e6

    def raise_(self, _now):
        return "ticket"

    def lower(self, _ticket, _now, _floor):
        self.lowered = self.now

    def is_waiting(self):
        if self.lowered is not None:
            return self.now < self.lowered + 30
        return 20 <= self.now < 25 or self.now >= self.stops_after


def test_a_flick_of_the_marker_is_not_a_suspension():
    gpu = Gpu(stops_after=150)
    assert switch(gpu, gpu.is_waiting, gpu.clock) == pytest.approx((150e-6, 30e-6), abs=3e-6)


def test_a_stream_that_never_stops_is_a_long_sample_and_the_gate_is_lowered():
    gpu = Gpu(stops_after=float("inf"))
    assert switch(gpu, gpu.is_waiting, gpu.clock)[0] > 0.01
    assert gpu.lowered is not None


def test_the_picture_is_drawn_from_the_saved_figures_that_were_right(tmp_path):
    records = {IDLE: record(1.0), ALONE: record(rate=100), GATE: record(1.2, 93)}
    records |= {"one queue": record(25.0, 101), FORCED: record(7.0, 50, problem="wrong vectors")}
    Report({"gpu": "any"}, saved := tmp_path / "saved.json").add(
        *summary("preemption-gpu", records)
    )
    picture.main([str(saved), str(out := tmp_path / "out.svg")])
    words = {*ElementTree.parse(out).getroot().itertext()}
    assert {"One queue", "25.0 ms", "101%", "1.20 ms", "93%", "idle GPU: 1.00 ms"} <= words
    assert "7.00 ms" not in words


@pytest.mark.parametrize("content", [json.dumps({"figures": []}), "[]", "no JSON"])
def test_no_picture_is_drawn_from_anything_else(tmp_path, content):
    (saved := tmp_path / "saved.json").write_text(content)
    with pytest.raises(SystemExit):
        picture.main([str(saved), str(out := tmp_path / "out.svg")])
    assert not out.exists()
