"""Merging each op into the one before it, wherever nothing else reads what lies between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from crosslane.program import Activation, Conv, Feed, Floats, Linear, Norm, Op, Scale, Value

_NONE = Activation.NONE


def fuse(ops: list[Op], result: Value) -> dict[Op, list[Value]]:
    """The ops that give `result`, with the Feeds first. Each has the results that it took over."""
    readers = Counter([result])
    for op in reversed(ops):
        if readers[op.out]:
            readers.update(op.inputs)
    # A merged op runs in the later one's turn, when all that it reads is ready.
    makers: dict[Value, Op] = {}
    parts: dict[Value, list[Value]] = {}
    for op in ops:
        if not readers[op.out]:
            continue
        parts[op.out] = [op.out]
        while pair := next(_merges(op, makers, readers), None):
            between, op = pair
            del makers[between]
            parts[op.out] += parts.pop(between)
        makers[op.out] = op
    ordered = sorted(makers.values(), key=lambda op: not isinstance(op, Feed))
    return {op: parts[op.out] for op in ordered}


def _merges(op: Op, makers: dict[Value, Op], readers: Counter[Value]) -> Iterator[tuple[Value, Op]]:
    if not isinstance(op, Scale | Norm | Linear | Conv):
        return
    for form in _commuted(op):
        if readers[form.x] == 1 and (merged := _merged(makers[form.x], form)):
            yield form.x, merged


def _commuted(op: Scale | Norm | Linear | Conv) -> Iterator[Scale | Norm | Linear | Conv]:
    yield op
    if isinstance(op, Scale) and (op.scale == 1).all():
        if op.residual is not None:
            yield replace(op, x=op.residual, residual=op.x)
        elif op.gate is not None and _only_gates(op) and op.gate.grid == op.x.grid:
            yield replace(op, x=op.gate, gate=op.x)


def _merged(first: Op, then: Op) -> Op | None:
    match first, then:
        case Conv() | Linear() | Scale(), Scale() if merged := _with_epilogue(first, then):
            return merged
        case Feed(), Scale() if _is_affine(then):
            shift = first.shift * then.scale + then.shift
            return replace(first, out=then.out, scale=first.scale * then.scale, shift=shift)
        case Norm(), Scale() if _is_affine(then):
            bias = first.bias * then.scale + then.shift
            return replace(first, out=then.out, weight=first.weight * then.scale, bias=bias)
        case Scale(), Norm(residual=None) if _only_adds(first):
            return replace(then, x=first.x, residual=first.residual)
        case Scale(), Linear(weight=np.ndarray() as weight) if _is_affine(first):
            bias = then.bias + np.einsum("ij,j->i", weight, first.shift)
            return replace(then, x=first.x, weight=weight * first.scale, bias=bias)
        case Conv(), Conv() if _only_pads(first):
            a, b = first.window.padding, then.window.padding
            padding = a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]
            return replace(then, x=first.x, window=replace(then.window, padding=padding))
    return None


def _with_epilogue(first: Conv | Linear | Scale, then: Scale) -> Op | None:
    """Conv and Scale add a residual before their activation, and Linear after its gate."""
    is_gated = not isinstance(first, Conv) and first.gate is not None
    if then.gate is not None and (
        isinstance(first, Conv) or (isinstance(first, Linear) and then.gate.grid != then.x.grid)
    ):
        return None
    if isinstance(first, Linear):
        if first.residual is not None:
            return None
        if _only_adds(then):
            return replace(first, out=then.out, residual=then.residual)
        if then.residual is not None and (then.activation is not _NONE or then.gate):
            return None
    if is_gated:
        return None
    if first.activation is _NONE:
        if first.residual is not None and (then.residual is not None or (then.scale != 1).any()):
            return None
        residual = first.residual or then.residual
        first = replace(_scaled(first, then), activation=then.activation, residual=residual)
    elif not _only_gates(then):
        return None
    first = replace(first, out=then.out)
    return first if isinstance(first, Conv) else replace(first, gate=then.gate)


def _scaled(op: Conv | Linear | Scale, by: Scale) -> Conv | Linear | Scale:
    if isinstance(op, Scale):
        return replace(op, scale=op.scale * by.scale, shift=op.shift * by.scale + by.shift)
    assert isinstance(op.weight, np.ndarray)
    weight: Floats = op.weight
    if (by.scale != 1).any():
        weight = weight * by.scale.reshape(-1, *[1] * (weight.ndim - 1))
    return replace(op, weight=weight, bias=op.bias * by.scale + by.shift)


def _is_affine(op: Scale) -> bool:
    return op.activation is _NONE and op.residual is None and op.gate is None


def _is_plain(op: Scale) -> bool:
    return op.activation is _NONE and bool((op.scale == 1).all()) and not op.shift.any()


def _only_adds(op: Scale) -> bool:
    return _is_plain(op) and op.gate is None


def _only_gates(op: Scale) -> bool:
    return _is_plain(op) and op.residual is None


def _only_pads(op: Conv) -> bool:
    copies = op.weight.size == op.groups and bool((op.weight == 1).all()) and not op.bias.any()
    return copies and op.window.stride == (1, 1) and op.activation is _NONE and not op.residual
