"""The op table."""

import pytest

from crosslane.backends.sycl import lowering
from crosslane.backends.sycl.lowering import Winner
from crosslane.errors import DeviceError
from tests.backends import op_table
from tests.backends.op_table import CASES
from tests.sycl.conftest import do_without


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(backend, case):
    op_table.check(case, backend)


@pytest.mark.parametrize("winner", [Winner.OURS, Winner.VENDOR], ids=["ours", "onemkl"])
def test_either_side_of_the_race_is_right(backend, monkeypatch, winner):
    monkeypatch.setattr(lowering, "WINNER", winner)
    try:
        for case in CASES:
            if case.name.startswith(("linear", "gated", "encoder")):
                op_table.check(case, backend, op_table.SHAPES[:1])
    except DeviceError as error:
        if "built without oneMKL" not in str(error):
            raise
        do_without(str(error))
