"""Calibration is kept for the next load, and a file that cannot be trusted is ignored."""

import json
import math
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crosslane.engine import planning
from crosslane.engine.calibration import FORMAT_VERSION, ProfileCache
from crosslane.scheduling import Cost, Profile
from tests.engine.watching import BOTH
from tests.scheduling.simulation import SHAPE

PROFILE = Profile(((16.0, 1e-4), (64.0, 3e-4)), ((100.0, 1e-5), (900.0, 2e-5)), 1e-4)
quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
numbers = st.floats() | st.integers() | st.sampled_from([0, 16, 64, 1e-8, 1e14, 10**400])
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text("1e.-na", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("12", max_size=2), inner),
    max_leaves=6,
)
curves = st.lists(st.tuples(numbers, numbers), max_size=3)


@pytest.fixture
def folder(brief_calibration, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "crosslane" / "profiles"


@pytest.fixture
def calibrations(folder, monkeypatch):
    """The lanes that were calibrated. To save time, they all get the same Profile."""
    seen = []
    monkeypatch.setattr(
        planning, "calibrate", lambda lane, *_: seen.append(lane) or (PROFILE, True)
    )
    return seen


def open_cache(hardware="a device", precision="fp32", max_length=48, max_tokens=64):
    backend = SimpleNamespace(hardware=hardware, precision=precision)
    return ProfileCache(backend, SimpleNamespace(ops=(), max_length=max_length), max_tokens)


def test_a_second_load_runs_no_batch(deploy, folder, lanes):
    deploy(device=BOTH)
    assert set(lanes.ran) == {"cpu", "gpu"}
    lanes.ran.clear()
    deploy(device=BOTH)
    assert not lanes.ran


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"device": BOTH, "plan": "cpu+gpu"}])
def test_with_no_choice_to_make_nothing_is_calibrated(deploy, calibrations, options):
    deploy(**options)
    assert not calibrations


@pytest.mark.parametrize("change", [{"version": FORMAT_VERSION + 1}, {"compute": []}], ids=str)
def test_a_load_replaces_files_that_it_cannot_use(deploy, folder, calibrations, change):
    deploy(device=BOTH)
    first, files = len(calibrations), {path: path.read_text() for path in folder.iterdir()}
    for path, text in files.items():
        path.write_text(json.dumps(json.loads(text) | change))
    deploy(device=BOTH)
    assert len(calibrations) == 2 * first > 0
    assert {path: path.read_text() for path in folder.iterdir()} == files


def test_a_disturbed_calibration_is_not_kept(deploy, folder, monkeypatch):
    monkeypatch.setattr(planning, "calibrate", lambda *_: (PROFILE, False))
    deploy(device=BOTH)
    assert not list(folder.glob("*"))


def test_a_cache_that_cannot_be_written(deploy, folder, calibrations):
    folder.parent.write_text("a file, where a folder should be")
    assert len(deploy(device=BOTH).embed(["a"])) == 1


@pytest.mark.parametrize(
    "other", [{"hardware": "b"}, {"precision": "int8"}, {"max_length": 9}, {"max_tokens": 9}]
)
def test_a_profile_is_only_for_what_it_was_measured_on(folder, other):
    open_cache().write(PROFILE)
    assert (open_cache().read(), open_cache(**other).read()) == (PROFILE, None)


def assert_ignored_or_usable(profile):
    if profile is not None:
        assert 0 <= profile.wake < math.inf
        for tokens in (1, 16, 40, 10**5):
            assert all(0 < s < math.inf for s in Cost(SHAPE, profile).estimate(tokens, 1, 0.0))


@quick
@given(field=st.sampled_from(["compute", "link", "wake"]), value=values | curves)
def test_any_value_in_a_field(folder, field, value):
    open_cache().write(PROFILE)
    (path,) = folder.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    assert_ignored_or_usable(open_cache().read())


@quick
@given(start=st.integers(0, 220), length=st.integers(0, 220), junk=st.binary(max_size=3))
def test_any_damage_to_the_bytes(folder, start, length, junk):
    open_cache().write(PROFILE)
    (path,) = folder.iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:start] + junk + content[start + length :])
    assert_ignored_or_usable(open_cache().read())
