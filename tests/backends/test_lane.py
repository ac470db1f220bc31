"""What every lane checks before a kernel sees a batch, and how a back end is chosen."""

import numpy as np
import pytest

from crosslane.backends import open_backends
from crosslane.errors import CrosslaneError, DeviceError, InputError
from crosslane.program import Batch
from tests.backends.op_table import CASES, MAX_LENGTH


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def lane(request):
    lane = open_backends(request.param)[0].compile(CASES[0].program(), 200)
    yield lane
    lane.close()


def with_offsets(*offsets):
    return Batch(Batch.of([[1, 2, 3]]).tokens, np.array(offsets, np.int32))


BAD_BATCHES = [
    (Batch.of([[999999]]), "token id 999999"),
    (Batch.of([[1, -1]]), "token id -1"),
    (Batch.of([[1, 2]], first_position=MAX_LENGTH - 1), "position 160"),
    (Batch.of([]), "not 0 in 0"),
    (Batch.of([[1], []]), "a sequence holds 1 to 160"),
    (Batch.of([[1] * 161]), "a sequence holds 1 to 160"),
    (Batch.of([[1] * 150] * 2), "1 to 200 tokens"),
    (with_offsets(0, 9), "offsets"),
    (with_offsets(0, 9, 3), "a sequence holds"),
]


def test_a_bad_batch_is_refused_and_the_lane_lives(lane):
    for batch, message in BAD_BATCHES:
        with pytest.raises(InputError, match=message):
            lane.run(batch)
    assert lane.run(Batch.of([[1, 2]])).shape == (2, 64)


def test_a_result_outlives_the_next_batch_and_the_lane(lane):
    first = lane.run(Batch.of([[1, 2]]))
    kept = first.copy()
    lane.run(Batch.of([[3, 4]]))
    lane.close()
    np.testing.assert_array_equal(first, kept)
    with pytest.raises(CrosslaneError, match="closed"):
        lane.run(Batch.of([[1]]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "tpu"}, DeviceError, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, DeviceError, "cuda:99"),
        ({"device": "cpu", "precision": "fp16"}, DeviceError, "no precision 'fp16'"),
        ({"device": "cpu", "threads": 0}, InputError, "threads"),
        ({"device": "cpu", "threads": 10**6}, DeviceError, "at most 1024 threads"),
    ],
)
def test_a_bad_choice_is_named(options, error, message):
    with pytest.raises(error, match=message):
        open_backends(**options)


def test_auto_takes_a_device_that_has_the_precision():
    assert open_backends("auto", "int8")[0].device == "cpu"
