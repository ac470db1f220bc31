"""From a Program to native steps, with a place in the arena for each buffer."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import numpy as np

from crosslane.backends.cpu import _native
from crosslane.backends.cpu._native import LINE, NO_LIMIT, WIDTH_MULTIPLE, PackedWeight, Slot, Type
from crosslane.backends.cpu.buffers import Buffer, Types, choose_buffers, choose_homes
from crosslane.backends.cpu.centring import centred
from crosslane.backends.cpu.convs import in_shallow_parts
from crosslane.backends.cpu.grouping import plan_items
from crosslane.backends.cpu.item_lowering import add_item_step
from crosslane.backends.cpu.packing import Run, pack, packed_bytes, pad, pad_bias, round_up, runs_of
from crosslane.program import (
    Attention,
    Conv,
    Embed,
    Input,
    ItemOp,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Program,
    Rope,
    Rows,
)
from crosslane.program.arena import plan_arena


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
    taps = sum(op.weight.size for op in program.ops if isinstance(op, Conv))
    return sum(packed_bytes(*matrix) for matrix in matrices) + taps * types.conv.value


def lower(program: Program, types: Types, forward: _native.Forward) -> None:
    """Fill `forward` with the steps of `program`."""
    program, zeros = (
        centred(program) if types.conv is Type.BF16 else (in_shallow_parts(program), {})
    )
    result = Buffer(program.output)
    steps = choose_buffers(program, types, result)
    homes = choose_homes(steps, result)
    uses = [[homes[b] for b in (*step.inputs, *step.outputs)] for step in steps] + [[result]]
    for index, (before, step) in enumerate(pairwise(steps), 1):
        if isinstance(step.op, Attention):  # a team may run the two with no wait between them
            uses[index] += [homes[b] for b in before.inputs]
    sizes = {buffer: buffer.token_bytes(program) for use in uses for buffer in use}
    is_outside = result.value.rows is Rows.PICKS
    offsets, row_bytes = plan_arena(uses, sizes | {result: 0} if is_outside else sizes)
    slots = {b: Slot(b.type, b.tiled, b.width, b.lines, offsets[homes[b]], False) for b in homes}
    if is_outside:
        slots[result] = Slot(Type.F32, False, result.width, 4 * result.width // LINE, 0, True)

    pack_once = cache(partial(pack, forward))

    def packed(op: Linear | Lookup, run: Run) -> PackedWeight:
        return pack_once(run, types.of(op, run))

    for step in steps:
        out, inputs = [slots[b] for b in step.outputs], [slots[b] for b in step.inputs]
        if program.form and isinstance(step.op, ItemOp):
            add_item_step(forward, step, out, inputs, program.form, zeros)
        else:
            _add(forward, step.op, step.outputs[0].height, out, inputs, packed, program.paged)
    if program.form:
        forward.take_items(plan_items(program, steps, result, slots))
    forward.finish(slots[result], result.height, result_width(program), row_bytes)


def _add(
    forward: _native.Forward,
    op: Op | None,
    rows: _native.Height,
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
            bias = pad_bias(op.bias, op.activation)
            epilogue = bias, _native.Activation[op.activation.name], gate, residual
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
