"""The GPU memory budget, from what a user writes to the bytes that the back ends get."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crosslane
from crosslane.engine import loading
from crosslane.errors import InputError

UNITS = {"MB": 10**6, "GB": 10**9, "TB": 10**12, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class Opened(Exception):
    pass


def budget(*settings):
    """What the next load opens its devices with."""

    def stop(_device, _precision, _threads, gpu_memory, *_):
        raise Opened(gpu_memory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "open_backends", stop)
        try:
            for setting in settings:
                crosslane.configure(gpu_memory=setting)
            with pytest.raises(Opened) as caught:
                crosslane.load("a model")
        finally:
            crosslane.configure(gpu_memory=None)
    return caught.value.args[0]


@quick
@given(
    hundredths=st.integers(200, 99_999),
    unit=st.sampled_from(list(UNITS)),
    form=st.sampled_from(["{}{}", "{} {}", " {}{}\n"]),
    case=st.sampled_from([str, str.lower, str.upper]),
)
def test_a_size_is_read_exactly(hundredths, unit, form, case):
    text = form.format(f"{hundredths // 100}.{hundredths % 100:02}", case(unit))
    assert budget(text) == hundredths * UNITS[unit] // 100


@pytest.mark.parametrize("size", [2**32, np.int64(2**32), "4294967296", "4Gi", "4194304KiB"])
def test_other_ways_to_write_one(size):
    assert budget(size) == 2**32


def test_none_lifts_the_budget():
    assert budget("4GiB", None) is None


@pytest.mark.parametrize(
    "size", [4, 0, -(2**32), 0.5, 4e9, True, "", "4", "GiB", "-4GB", "50%", "4 GB each", b"4GB"]
)
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(InputError, match=r"gpu_memory must be a size.*4GiB"):
        budget(size)


@quick
@given(st.text("0123456789. kKMGTiIbBe-_\u0664\u212a\u0131") | st.integers() | st.floats())
def test_anything_is_a_size_or_a_clear_refusal(size):
    with suppress(InputError):
        found = budget(size)
        assert type(found) is int
        assert found > 0


def test_resident_mode_needs_a_reserve(monkeypatch):
    monkeypatch.setattr(loading, "_reserve", None)
    monkeypatch.setattr(loading, "_resident", False)
    with pytest.raises(InputError, match=r"set reserve, .* or resident=False"):
        crosslane.configure(resident=True)
    with pytest.raises(InputError, match="resident must be"):
        crosslane.configure(reserve=0.2, resident="yes")
    crosslane.configure(reserve=0.2, resident=True)
    with pytest.raises(InputError, match=r"set reserve, .* or resident=False"):
        crosslane.configure(reserve=None)
    assert (loading._reserve, loading._resident) == (0.2, True)
