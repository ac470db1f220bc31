"""Splits: one paged Program, rewritten as parts for several devices.

Stages run in order. The parts of a stage all get the same Step and the same rows, and the sum of
their results is the rows for the next stage.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from crosslane.program.cuts import cut
from crosslane.program.ops import (
    HEAD_MULTIPLE,
    Attention,
    Input,
    Linear,
    Lookup,
    Norm,
    Op,
    Rope,
    Rows,
    Value,
)
from crosslane.program.program import Program
from crosslane.program.stored import Format, Slab, Stored, Weight

Stages = list[list[tuple[int, Program]]]  # each part comes with the index of its device
Ops = tuple[Op, ...]

_ATTENTION = (Norm, Linear, Rope, Attention, Linear)
_FEED_FORWARD = (Norm, Linear, Linear, Linear)
_LAYER = len(_ATTENTION) + len(_FEED_FORWARD)


def layer_count(program: Program) -> int:
    count = sum(isinstance(op, Attention) for op in program.ops)
    layout = (Lookup, *(_ATTENTION + _FEED_FORWARD) * count)
    if not program.paged or tuple(map(type, program.ops[: len(layout)])) != layout:
        raise ValueError("only a paged decoder can be split")
    return count


def by_layers(program: Program, first: int) -> Stages:
    """Device 0 gets the `first` layers. The table and the head go with the layer next to them."""
    count = layer_count(program)
    if not 0 <= first <= count:
        raise ValueError(f"cannot take {first} layers of {count}")
    if first in (0, count):
        return [[(0 if first else 1, program)]]
    before, after = cut(program, 1 + first * _LAYER)
    return [[(0, before)], [(1, after)]]


def by_rows(program: Program, shares: Sequence[float]) -> Stages:
    """Each half of a layer is a stage, shared out as nearly as its heads and blocks allow.

    The table and the head stay whole, on the device with the largest share.
    """
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"cannot share in the proportions {shares}")
    ops, end = program.ops, 1 + layer_count(program) * _LAYER
    home = max(range(len(shares)), key=shares.__getitem__)
    halves: list[list[tuple[int, Ops]]] = []
    for start in range(1, end, _LAYER):
        middle = start + len(_ATTENTION)
        halves.append(list(_attention_parts(ops[start:middle], shares)))
        halves.append(list(_feed_forward_parts(ops[middle : start + _LAYER], shares)))

    stages: list[list[tuple[int, Ops]]] = [[(home, ops[:1])]]
    for parts in [*halves, [(home, ops[end:])]]:
        device, before = stages[-1][0]
        if len(stages[-1]) == len(parts) == 1 and parts[0][0] == device:
            stages[-1] = [(device, before + parts[0][1])]
        else:
            stages.append([(index, (Input(before[-1].out), *part)) for index, part in parts])
    return [[(device, replace(program, ops=part)) for device, part in stage] for stage in stages]


def parts_of(joined: Program) -> Iterator[Program]:
    """The parts that were joined to weigh one device's load. Each Input starts one."""
    starts = (at for at, op in enumerate(joined.ops) if at and isinstance(op, Input))
    for start, stop in pairwise([0, *starts, len(joined.ops)]):
        yield replace(joined, ops=joined.ops[start:stop])


def _attention_parts(ops: Ops, shares: Sequence[float]) -> Iterator[tuple[int, Ops]]:
    """By key/value heads, each with the queries that read it."""
    norm, qkv, rope, attention, output = cast(tuple[Norm, Linear, Rope, Attention, Linear], ops)
    width, group = attention.head_width, attention.heads // attention.kv_heads
    queries, keys = attention.out.width, attention.kv_heads * width
    step = math.lcm(group * width, _block(output.weight)) // (group * width)
    for device, start, stop in _spans(attention.kv_heads, step, shares):
        if stop - start == attention.kv_heads:
            yield device, ops
            return
        own = range(start * group * width, stop * group * width)
        pairs = [range(at + start * width, at + stop * width) for at in (queries, queries + keys)]
        projected = _some_rows(qkv, own, *pairs)
        heads, kv_heads = (stop - start) * group, stop - start
        turned = replace(
            rope,
            out=_tokens(projected.out.width),
            qkv=projected.out,
            heads=heads,
            kv_heads=kv_heads,
        )
        attended = replace(
            attention, out=_tokens(len(own)), qkv=turned.out, heads=heads, kv_heads=kv_heads
        )
        yield device, (norm, projected, turned, attended, _some_columns(output, attended.out, own))


def _feed_forward_parts(ops: Ops, shares: Sequence[float]) -> Iterator[tuple[int, Ops]]:
    norm, gate, up, down = cast(tuple[Norm, Linear, Linear, Linear], ops)
    step = math.lcm(HEAD_MULTIPLE, _block(down.weight))
    for device, start, stop in _spans(up.out.width, step, shares):
        if stop - start == up.out.width:
            yield device, ops
            return
        own = range(start, stop)
        own_gate = _some_rows(gate, own)
        own_up = replace(_some_rows(up, own), gate=own_gate.out)
        yield device, (norm, own_gate, own_up, _some_columns(down, own_up.out, own))


def _spans(total: int, step: int, shares: Sequence[float]) -> Iterator[tuple[int, int, int]]:
    """Each device that gets any of `total`, with its start and stop. It gets whole steps."""
    steps, largest = -(-total // step), max(shares)
    scale = steps / sum(share / largest for share in shares)
    due = [share / largest * scale for share in shares]
    counts = [int(each) for each in due]
    neediest = sorted(range(len(due)), key=lambda device: counts[device] - due[device])
    for device in neediest[: steps - sum(counts)]:
        counts[device] += 1
    for device, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
        if stop > start:
            yield device, start * step, min(stop * step, total)


def _some_rows(op: Linear, *spans: range) -> Linear:
    slabs = []
    for span in spans:
        top = 0
        for slab in _slabs(op.weight):
            start, stop = max(span.start - top, 0), min(span.stop - top, slab.rows)
            if start < stop:
                slabs.append(_window(slab, range(start, stop), range(slab.width)))
            top += slab.rows
    bias = np.concatenate([op.bias[span.start : span.stop] for span in spans])
    return replace(op, out=_tokens(len(bias)), weight=Stored(tuple(slabs)), bias=bias)


def _some_columns(op: Linear, x: Value, span: range) -> Linear:
    """One term of the sum. The first also has the bias and the residual."""
    weight = Stored(tuple(_window(slab, range(slab.rows), span) for slab in _slabs(op.weight)))
    if span.start == 0:
        return replace(op, x=x, weight=weight)
    return replace(op, x=x, weight=weight, bias=np.zeros_like(op.bias), residual=None)


def _window(slab: Slab, rows: range, columns: range) -> Slab:
    """Nothing is read until a back end asks, and blocks are passed on as they are."""
    left, right = columns.start, columns.stop
    if slab.format is not Format.F32:
        left, right = slab.format.bytes_of(left), slab.format.bytes_of(right)

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.ascontiguousarray(slab.read(rows.start + start, rows.start + stop)[:, left:right])

    return Slab(slab.format, len(rows), len(columns), read)


def _slabs(weight: Weight) -> tuple[Slab, ...]:
    return (weight if isinstance(weight, Stored) else Stored.of(weight)).slabs


def _block(weight: Weight) -> int:
    return math.lcm(*(slab.format.block_weights for slab in _slabs(weight)))


def _tokens(width: int) -> Value:
    return Value(Rows.TOKENS, width)
