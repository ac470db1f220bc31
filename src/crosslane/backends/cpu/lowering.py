"""From a Program to native steps: choose how each value is stored, and where."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from crosslane.backends.cpu import _native
from crosslane.backends.cpu._native import LINE, WIDTH_MULTIPLE, Slot, Type
from crosslane.program import (
    Attention,
    Embed,
    Floats,
    Input,
    Linear,
    Norm,
    Op,
    Pool,
    Program,
    Rows,
    Value,
)
from crosslane.program.arena import plan_arena


@dataclass(frozen=True)
class Types:
    """What the multiplies on token rows take. Sums, norms, the residual and heads are fp32."""

    linear: Type
    attention: Type


@dataclass(frozen=True)
class _Buffer:
    """A value in one type and layout. Multiplies read tiled buffers, and other steps plain fp32."""

    value: Value
    type: Type = Type.F32
    tiled: bool = False

    @property
    def width(self) -> int:
        return _round_up(self.value.width, WIDTH_MULTIPLE)

    @property
    def lines(self) -> int:
        lines = _round_up(self.width * self.type.value, LINE) // LINE
        if self.type is Type.I8:
            return lines + 1  # for the row's range
        return lines if self.tiled else lines | 1  # an odd stride spreads rows over cache sets


@dataclass(frozen=True)
class _Step:
    op: Op | None  # None converts from one buffer to others
    inputs: list[_Buffer]
    outputs: list[_Buffer]


def lower(program: Program, types: Types, forward: _native.Forward) -> None:
    """Fill `forward` with the steps of `program`."""
    result = _Buffer(program.output)
    steps = _choose_buffers(program, types, result)
    uses = [[*step.inputs, *step.outputs] for step in steps] + [[result]]
    offsets, row_bytes = plan_arena(uses, {b: b.lines * LINE for use in uses for b in use})
    slots = {b: Slot(b.type, b.tiled, b.width, b.lines, offset) for b, offset in offsets.items()}
    for step in steps:
        rows = _native.Rows[step.outputs[0].value.rows.name]
        _add(
            forward,
            step.op,
            rows,
            [slots[b] for b in step.outputs],
            [slots[b] for b in step.inputs],
        )
    forward.finish(
        slots[result], _native.Rows[result.value.rows.name], result.value.width, row_bytes
    )


def _choose_buffers(program: Program, types: Types, result: _Buffer) -> list[_Step]:
    def reads(op: Op) -> list[_Buffer]:
        if isinstance(op, Linear):
            on_tokens = op.x.rows is Rows.TOKENS
            return [_Buffer(op.x, types.linear if on_tokens else Type.F32, tiled=True)]
        if isinstance(op, Attention):
            return [_Buffer(op.qkv, types.attention, tiled=True)]
        return [_Buffer(value) for value in op.inputs]

    wanted: dict[Value, list[_Buffer]] = defaultdict(list)
    for buffer in dict.fromkeys([result, *(b for op in program.ops for b in reads(op))]):
        wanted[buffer.value].append(buffer)

    steps = []
    for op in program.ops:
        outputs = wanted[op.out] or [_Buffer(op.out)]
        if not isinstance(op, Linear | Attention):
            steps.append(_Step(op, reads(op), outputs))
            continue
        # These write blocks, not rows: they fill one buffer, and cannot quantize it.
        direct = max(outputs, key=lambda buffer: buffer.type.value)
        if direct.type is Type.I8:
            direct = _Buffer(op.out, types.attention)
        steps.append(_Step(op, reads(op), [direct]))
        if others := [buffer for buffer in outputs if buffer != direct]:
            steps.append(_Step(None, [direct], others))
    return steps


def _add(
    forward: _native.Forward, op: Op | None, rows: _native.Rows, out: list[Slot], inputs: list[Slot]
) -> None:
    match op:
        case None:
            forward.add_convert(rows, out, inputs[0])
        case Embed():
            forward.add_embed(out, _pad(op.words), _pad(op.types), _pad(op.positions))
        case Input():
            forward.add_input(rows, out, op.out.width)
        case Norm():
            residual = None if op.residual is None else inputs[1]
            weight, bias = _pad(op.weight), _pad(op.bias)
            forward.add_norm(rows, out, inputs[0], residual, op.x.width, weight, bias, op.epsilon)
        case Linear():
            weight, activation = _pad(_pad(op.weight), 0), _native.Activation[op.activation.name]
            forward.add_linear(rows, out[0], inputs[0], weight, _pad(op.bias), activation)
        case Attention():
            table, centre = op.distance_bias, 0
            if table is not None:
                centre = table.shape[1] // 2
                table = np.pad(
                    table, [(0, 0), (0, WIDTH_MULTIPLE)]
                )  # vector loads run past the end
            forward.add_attention(out[0], inputs[0], op.heads, op.scale, table, centre)
        case Pool():
            modes = [_native.Pooling[mode.name] for mode in op.modes]
            forward.add_pool(out, inputs[0], op.x.width, modes)


def _pad(array: Floats, axis: int = -1) -> Floats:
    """Zero weights keep the padding columns of every buffer zero."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % WIDTH_MULTIPLE)
    return np.pad(array, padding) if padding[axis][1] else array


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
