"""Cuts: the places where one device can hand a batch to another."""

from dataclasses import replace

from crosslane.program.ops import Attention, Input, Linear, Rows
from crosslane.program.program import Program


def cut_points(program: Program) -> list[int]:
    """The ops that a cut can come before: those from which on only one earlier value is read."""
    written = {op.out: index for index, op in enumerate(program.ops)}
    points, earliest = [], len(program.ops)
    for index in range(len(program.ops) - 1, 0, -1):
        earliest = min(earliest, *(written[value] for value in program.ops[index].inputs))
        if earliest >= index - 1:
            points.append(index)
    return points[::-1]


def cut(program: Program, at: int) -> tuple[Program, Program]:
    """Two Programs that share this one's ops. The second starts from the first one's output."""
    if at not in cut_points(program):
        raise ValueError(f"more than one value is live before op {at}")
    before, after = program.ops[:at], program.ops[at:]
    return replace(program, ops=before), replace(program, ops=(Input(before[-1].out), *after))


def front_cut(program: Program) -> int:
    """After the table look-ups and their norm: before the first multiply."""
    first = next(i for i, op in enumerate(program.ops) if isinstance(op, Linear | Attention))
    return max(point for point in cut_points(program) if point <= first)


def tail_cut(program: Program) -> int:
    """Before the head. If pooling is all the head that there is, before that."""
    pool = next(i for i, op in enumerate(program.ops) if op.out.rows is Rows.SEQUENCES)
    return min(pool + 1, len(program.ops) - 1)
