import numpy as np
import pytest

from benchmarks import BenchmarkError
from benchmarks.file_rate import check_every_row

EXPECTED = np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0, 1, 2, 0, 1], "wrote 5 vectors for 6 lines"), ([0, 1, 2, 0, 2, 1], "wrong vectors")],
)
def test_a_lost_or_moved_row_is_noticed(rows, message):
    check_every_row(EXPECTED[[0, 1, 2, 0, 1, 2]], EXPECTED, copies=2)
    with pytest.raises(BenchmarkError, match=message):
        check_every_row(EXPECTED[rows], EXPECTED, copies=2)
