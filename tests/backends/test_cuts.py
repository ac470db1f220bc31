"""A Program that is cut in two gives what it gave whole, on every back end."""

import numpy as np
import pytest

from crosslane.backends import open_backends
from crosslane.backends.reference import ReferenceBackend
from crosslane.errors import InputError
from crosslane.program import Embed, Input, Linear, Norm, Pool
from crosslane.program.cuts import cut, cut_points, front_cut, tail_cut
from tests.backends import op_table
from tests.backends.op_table import CASES, SHAPES

HEAD, ENCODER, ODD_ENCODER = CASES[-3:]
IN_GROUPS = (64, 31, 50, 9) * 8


def kinds(program):
    return [type(op) for op in program.ops]


def test_a_cut_never_crosses_a_residual():
    program = ENCODER.program()
    points = cut_points(program)
    assert points == [1, 2, 6, 9, 13, 16]
    assert all(isinstance(program.ops[point - 1], Embed | Norm) for point in points)
    with pytest.raises(ValueError, match="more than one value"):
        cut(program, 4)


def test_the_front_is_the_look_ups_and_the_tail_is_the_head():
    encoder, classifier = ENCODER.program(), HEAD.program()
    assert kinds(cut(encoder, front_cut(encoder))[0]) == [Embed, Norm]
    assert kinds(cut(encoder, tail_cut(encoder))[1]) == [Input, Pool]
    assert kinds(cut(classifier, tail_cut(classifier))[1]) == [Input, Linear, Norm, Linear]


@pytest.mark.parametrize("case", [HEAD, ODD_ENCODER], ids=lambda case: case.name)
def test_both_sides_of_every_cut(case, target):
    (backend,) = open_backends(target.device, target.precision, threads=3)
    program = case.program()
    whole = backend.compile(program, sum(IN_GROUPS))
    for point in cut_points(program):
        first, second = (
            backend.compile_part(p, whole, sum(IN_GROUPS)) for p in cut(program, point)
        )
        for lengths in [IN_GROUPS, *SHAPES[:4]]:
            batch = case.batch(lengths)
            got = second.run(batch, first.run(batch))
            op_table.assert_rows_match(got, case, lengths, target.precision)
        first.close()
        second.close()
    got = whole.run(case.batch(SHAPES[0]))
    op_table.assert_rows_match(got, case, SHAPES[0], target.precision)
    whole.close()


def test_rows_of_the_wrong_shape_are_refused():
    lane, batch = ReferenceBackend().compile(cut(ENCODER.program(), 2)[1]), ENCODER.batch((5, 2))
    for rows in (None, np.zeros((6, 64), np.float32), np.zeros((7, 64))):
        with pytest.raises(InputError, match=r"float32 rows of \(7, 64\)"):
            lane.run(batch, rows)
