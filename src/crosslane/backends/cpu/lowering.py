"""From a Program to native steps: choose how each value is stored, and where."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from crosslane.backends.cpu import _native
from crosslane.backends.cpu._native import LINE, NO_LIMIT, WIDTH_MULTIPLE, PackedWeight, Slot, Type
from crosslane.backends.cpu.packing import Run, pack, packed_bytes, pad, round_up, runs_of
from crosslane.program import (
    Attention,
    Embed,
    Format,
    Input,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Program,
    Rope,
    Rows,
    Value,
)
from crosslane.program.arena import plan_arena


@dataclass(frozen=True)
class Types:
    """What the multiplies on token rows take. Sums, norms, the residual and heads are fp32."""

    linear: Type
    attention: Type

    def of(self, op: Linear | Lookup, run: Run) -> Type:
        if run[0].format is not Format.F32:
            return Type.F32  # the kernel codes the rows itself
        if isinstance(op, Lookup):
            return Type.F32 if self.linear is Type.F32 else Type.BF16
        return Type.F32 if op.x.rows is Rows.SEQUENCES else self.linear


@dataclass(frozen=True)
class _Buffer:
    """A value in one type and layout. Dense multiplies read tiled buffers; the rest, plain f32."""

    value: Value
    type: Type = Type.F32
    tiled: bool = False

    @property
    def width(self) -> int:
        return round_up(self.value.width)

    @property
    def lines(self) -> int:
        lines = round_up(self.width * self.type.value, LINE) // LINE
        if self.type is Type.I8:
            return lines + 1  # for the row's range
        return lines if self.tiled else lines | 1  # an odd stride spreads rows over cache sets


@dataclass(frozen=True)
class _Step:
    op: Op | None  # None converts from one buffer to others
    inputs: list[_Buffer]
    outputs: list[_Buffer]


def result_width(program: Program) -> int:
    """Of the array that a run fills. Logits are too wide for the arena, and go straight there."""
    out = program.output
    return round_up(out.width) if out.rows is Rows.PICKS else out.width


def weight_bytes(program: Program, types: Types) -> int:
    matrices = {
        (run, types.of(op, run))
        for op in program.ops
        if isinstance(op, Linear | Lookup)
        for run in runs_of(op.weight if isinstance(op, Linear) else op.words)
    }
    return sum(packed_bytes(*matrix) for matrix in matrices)


def lower(program: Program, types: Types, forward: _native.Forward) -> None:
    """Fill `forward` with the steps of `program`."""
    result = _Buffer(program.output)
    steps = _choose_buffers(program, types, result)
    uses = [[*step.inputs, *step.outputs] for step in steps] + [[result]]
    sizes = {buffer: buffer.lines * LINE for use in uses for buffer in use}
    is_outside = result.value.rows is Rows.PICKS
    offsets, row_bytes = plan_arena(uses, sizes | {result: 0} if is_outside else sizes)
    slots = {b: Slot(b.type, b.tiled, b.width, b.lines, at, False) for b, at in offsets.items()}
    if is_outside:
        slots[result] = Slot(Type.F32, False, result.width, 4 * result.width // LINE, 0, True)

    pack_once = cache(partial(pack, forward))

    def packed(op: Linear | Lookup, run: Run) -> PackedWeight:
        return pack_once(run, types.of(op, run))

    for step in steps:
        rows = _native.Rows[step.outputs[0].value.rows.name]
        out, inputs = [slots[b] for b in step.outputs], [slots[b] for b in step.inputs]
        _add(forward, step.op, rows, out, inputs, packed, program.paged)
    rows = _native.Rows[result.value.rows.name]
    forward.finish(slots[result], rows, result_width(program), row_bytes)


def _choose_buffers(program: Program, types: Types, result: _Buffer) -> list[_Step]:
    def reads(op: Op) -> list[_Buffer]:
        if isinstance(op, Linear):  # x for each run, and then the gate and the residual
            forms = (
                _Buffer(op.x, types.of(op, run), tiled=run[0].format is Format.F32)
                for run in runs_of(op.weight)
            )
            return [*forms, *map(_Buffer, op.inputs[1:])]
        if isinstance(op, Attention) and not program.paged:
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
    forward: _native.Forward,
    op: Op | None,
    rows: _native.Rows,
    out: list[Slot],
    inputs: list[Slot],
    packed: Callable[[Linear | Lookup, Run], PackedWeight],
    paged: bool,
) -> None:
    match op:
        case None:
            forward.add_convert(rows, out, inputs[0])
        case Embed():
            forward.add_embed(out, pad(op.words), pad(op.types), pad(op.positions))
        case Lookup():
            forward.add_lookup(out, packed(op, op.words.slabs))
        case Input():
            forward.add_input(rows, out, op.out.width)
        case Norm():
            residual = None if op.residual is None else inputs[1]
            affine = pad(op.weight), pad(op.bias), op.epsilon
            forward.add_norm(rows, out, inputs[0], residual, op.x.width, *affine, op.centred)
        case Linear():
            runs, first = runs_of(op.weight), 0
            gate = None if op.gate is None else inputs[len(runs)]
            residual = None if op.residual is None else inputs[-1]
            epilogue = pad(op.bias), _native.Activation[op.activation.name], gate, residual
            for run, x in zip(runs, inputs, strict=False):
                forward.add_linear(rows, out[0], x, packed(op, run), first, *epilogue)
                first += sum(slab.rows for slab in run)
        case Rope():
            turns = op.frequencies, op.norms, op.magnitude, op.epsilon
            forward.add_rope(out, inputs[0], op.heads, op.kv_heads, *turns)
        case Attention():
            _add_attention(forward, op, out[0], inputs[0], paged)
        case Pool():
            modes = [_native.Pooling[mode.name] for mode in op.modes]
            forward.add_pool(out, inputs[0], op.x.width, modes)
        case Pick():
            forward.add_pick(out, inputs[0])


def _add_attention(
    forward: _native.Forward, op: Attention, out: Slot, qkv: Slot, paged: bool
) -> None:
    behind, ahead = (NO_LIMIT if reach is None else reach for reach in (op.behind, op.ahead))
    if paged:
        forward.add_paged_attention(out, qkv, op.heads, op.kv_heads, behind, op.scale)
        return
    table, centre = op.distance_bias, 0
    if table is not None:
        centre = table.shape[1] // 2
        table = np.pad(table, [(0, 0), (0, WIDTH_MULTIPLE)])  # vector loads run past the end
    forward.add_attention(out, qkv, op.heads, op.kv_heads, behind, ahead, op.scale, table, centre)
