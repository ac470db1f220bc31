"""The cost curves, and what live timings do to them."""

from dataclasses import replace

import pytest

from crosslane.program import Timing
from crosslane.scheduling import Cost, Profile
from tests.scheduling.simulation import MS, SHAPE

LINK = 0.1 * MS
PROFILE = Profile(((10, MS), (100, 2 * MS), (1000, 20 * MS)), ((1, LINK), (1e9, LINK)), 0.0)
NOW, MANY = 100.0, 30


@pytest.fixture
def cost():
    return Cost(SHAPE, PROFILE)


def observe(cost, compute, times=MANY, link=LINK, waited=0.0, idle=0.0):
    """Batches of 100 tokens. Returns how long the last was held up."""
    started = NOW + waited
    timing = Timing(NOW, NOW, started, started + compute, started + compute + link)
    return [cost.observe(100, 1, timing, NOW - idle) for _ in range(times)][-1]


def estimate(cost, tokens=100, later=0.0):
    return pytest.approx(cost.estimate(tokens, 1, NOW + later))


@pytest.mark.parametrize(
    ("tokens", "ms"), [(1, 1), (10, 1), (55, 1.5), (100, 2), (550, 11), (1000, 20), (3000, 60)]
)
def test_a_curve_is_level_then_straight_between_points_then_proportional(cost, tokens, ms):
    assert estimate(cost, tokens) == (ms * MS, LINK)


def test_a_curve_of_one_point():
    cost = Cost(SHAPE, replace(PROFILE, compute=((10, MS),)))
    assert (estimate(cost, 5), estimate(cost, 50)) == ((MS, LINK), (5 * MS, LINK))


def test_padding_is_charged_for():
    cost = Cost(replace(SHAPE, padded=lambda tokens: tokens + -tokens % 100), PROFILE)
    assert estimate(cost, 1) == (2 * MS, LINK)


def test_long_sequences_cost_more_than_as_many_tokens_in_short_ones():
    cost = Cost(replace(SHAPE, attention=0.001), PROFILE)
    assert cost.estimate(500, 1, NOW)[0] > 1.4 * cost.estimate(500, 50, NOW)[0]


def test_a_guess_rises_with_the_batch_and_the_model():
    small, large = (Cost(SHAPE, Profile.guess(replace(SHAPE, flops=f))) for f in (10**6, 10**8))
    assert 0 < small.estimate(50, 1, NOW)[0] < small.estimate(500, 1, NOW)[0]
    assert small.estimate(500, 1, NOW)[0] < large.estimate(500, 1, NOW)[0]


@pytest.mark.parametrize("factor", [0.5, 3])
def test_live_timings_correct_their_own_stretch(cost, factor):
    observe(cost, factor * 2 * MS, link=factor * LINK)
    assert estimate(cost) == (factor * 2 * MS, factor * LINK)
    assert estimate(cost, 55) == (factor * 1.5 * MS, factor * LINK)
    assert cost.estimate(1000, 1, NOW)[0] == pytest.approx(20 * MS)


def test_a_stray_timing_is_ignored(cost):
    for _ in range(3):
        observe(cost, 1.0, times=1, link=1.0)
        assert estimate(cost) == (2 * MS, LINK)
        observe(cost, 2 * MS)


def test_a_correction_is_forgotten(cost):
    observe(cost, 6 * MS)
    assert estimate(cost, later=0.1) == (6 * MS, LINK)
    assert estimate(cost, later=3600) == (2 * MS, LINK)


def test_a_wait_for_another_process_is_reported_and_bends_no_curve(cost):
    assert observe(cost, 2 * MS, waited=5 * MS) == pytest.approx(5 * MS, abs=2 * LINK)
    assert estimate(cost) == (2 * MS, LINK)


def test_a_wait_for_our_own_batch_is_no_hold_up(cost):
    assert observe(cost, 2 * MS, waited=5 * MS, idle=-5 * MS) == 0


def test_slowness_after_a_pause_is_put_down_to_waking(cost):
    observe(cost, 2.5 * MS, idle=1.0)
    assert cost.wake.get(NOW) == pytest.approx(0.5 * MS)
    assert estimate(cost) == (2 * MS, LINK)
