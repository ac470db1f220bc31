from threading import Barrier

import numpy as np
import pytest

from benchmarks.pipeline.driver import drive, poisson


class Clock:
    def __init__(self):
        self.now = 100.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        assert seconds > 0
        self.now += seconds


def test_arrivals_are_seeded_and_have_exponential_gaps():
    schedule = poisson(200, 20_000, seed=1)
    assert schedule == poisson(200, 20_000, seed=1) != poisson(200, 20_000, seed=2)
    gaps = np.diff([0, *schedule])
    assert gaps.min() > 0
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.005, 0.005), rel=0.03)


def test_a_call_is_timed_from_its_intended_arrival_and_does_not_shift_the_schedule():
    clock = Clock()

    def call(index):
        clock.sleep([1, 5, 1, 1][index])
        return -index

    load = drive(call, [0, 2, 4, 10], clock=clock, sleep=clock.sleep, threads=1)
    assert load.lateness == pytest.approx([0, 0, 3, 0], abs=1e-9)
    assert load.latency == pytest.approx([1, 5, 4, 1])
    assert load.answers == [0, -1, -2, -3]


def test_an_arrival_does_not_wait_for_earlier_calls():
    everyone = Barrier(9, timeout=30)
    load = drive(lambda _: everyone.wait(), [0.0] * 8, meanwhile=everyone.wait)
    assert len(set(load.answers)) == 8


def test_a_failed_call_fails_the_load():
    with pytest.raises(ZeroDivisionError):
        drive(lambda index: 1 / index, [0.0, 0.0])
