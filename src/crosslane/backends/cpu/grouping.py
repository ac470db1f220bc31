"""How many items share a group, and how far each goes alone first.

A CNN starts with many pixels and few weights, and ends the other way round. So its early steps
keep to L2 only for one item at a time, and its late ones need several to pay for their weights.
"""

from collections.abc import Mapping
from itertools import accumulate

from crosslane.backends.cpu import _native
from crosslane.backends.cpu.buffers import Buffer, Step
from crosslane.backends.cpu.packing import runs_of
from crosslane.program import Conv, Linear, Program

_ROWS_FOR_A_WEIGHT = 256  # with fewer, a multiply waits for its weights
_FEWEST_TOKENS, _MOST_TOKENS = 256, 1024  # in a group
_CACHED_BYTES = 3 << 19  # of activations, in an L2 of 2 MiB


def plan_items(
    program: Program, steps: list[Step], result: Buffer, slots: Mapping[Buffer, _native.Slot]
) -> _native.ItemPlan:
    assert program.form is not None
    items = group_items(program)
    alone = steps_alone(program, steps, result, items)
    carried = [_native.Carried(slots[b], b.height) for b in _live(steps, result)[alone]]
    widest = max(buffer.width for buffer in slots)
    native = sum(
        len(runs_of(s.op.weight)) if isinstance(s.op, Linear) else 1 for s in steps[:alone]
    )
    return _native.ItemPlan(program.form.bytes, widest, items * program.max_length, native, carried)


def group_items(program: Program) -> int:
    """Enough for the median weight to meet its rows."""
    multiplies = sorted(
        (program.rows_of_each(op.out), op.weight.size)
        for op in program.ops
        if isinstance(op, Linear | Conv)
    )
    sums = list(accumulate(size for _, size in multiplies))
    past_half = (
        rows for (rows, _), sum_ in zip(multiplies, sums, strict=True) if 2 * sum_ >= sums[-1]
    )
    items = _ROWS_FOR_A_WEIGHT // next(past_half, _ROWS_FOR_A_WEIGHT)
    length = program.max_length
    return max(1, _FEWEST_TOKENS // length, min(items, _MOST_TOKENS // length))


def steps_alone(program: Program, steps: list[Step], result: Buffer, items: int) -> int:
    """So that the fewest bytes come from beyond L2."""

    def size(buffers: list[Buffer]) -> int:
        return sum(buffer.bytes_of(program, items) for buffer in buffers) // items

    def saved(step: Step) -> float:
        touched, weights = size([*step.inputs, *step.outputs]), 0
        if isinstance(step.op, Linear | Conv):
            weights = step.op.weight.size * step.inputs[0].type.value
        spills = touched * items > _CACHED_BYTES
        return spills * min(touched, _CACHED_BYTES) - weights * (1 - 1 / items)

    savings = accumulate(map(saved, steps), initial=0.0)
    gains = [each - 2 * size(b) for each, b in zip(savings, _live(steps, result), strict=True)]
    return gains.index(max(gains)) if items > 1 else 0


def _live(steps: list[Step], result: Buffer) -> list[list[Buffer]]:
    """Before each step, and at the end."""
    live = [[result]]
    for step in reversed(steps):
        kept = (buffer for buffer in live[-1] if buffer not in step.outputs)
        live.append(list(dict.fromkeys([*kept, *step.inputs])))
    return live[::-1]
