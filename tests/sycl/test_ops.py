"""The op table."""

import pytest

from tests.backends import op_table
from tests.backends.op_table import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(backend, case):
    op_table.check(case, backend)
