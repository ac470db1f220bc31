"""Choosing the types and layouts that each value is stored in."""

from collections import defaultdict
from dataclasses import dataclass

from crosslane.backends.cpu import _native
from crosslane.backends.cpu._native import BAND, LINE, Type
from crosslane.backends.cpu.convs import bundles_of, is_multiplied
from crosslane.backends.cpu.packing import Run, round_up, runs_of
from crosslane.program import (
    Attention,
    Conv,
    Feed,
    Flatten,
    Format,
    Join,
    Linear,
    Lookup,
    Norm,
    Op,
    Program,
    Rows,
    Scale,
    Value,
    WindowPool,
)

_RUN_NUMBERS = 256  # about, in a row that holds a run of narrow pixels


@dataclass(frozen=True)
class Types:
    """What the multiplies on token rows take. Sums, norms, the residual and heads are fp32."""

    linear: Type
    attention: Type

    @property
    def conv(self) -> Type:
        """Also of the pixels between Convs. The taps of one sum could not share an i8 range."""
        return self.attention

    def of(self, op: Linear | Lookup, run: Run) -> Type:
        if run[0].format is not Format.F32:
            return Type.F32  # the kernel codes the rows itself
        if isinstance(op, Lookup):
            return Type.F32 if self.linear is Type.F32 else Type.BF16
        return Type.F32 if op.x.rows is Rows.SEQUENCES else self.linear


@dataclass(frozen=True)
class Buffer:
    """A value in one type and layout. Dense multiplies read tiled buffers, and the rest plain."""

    value: Value
    type: Type = Type.F32
    tiled: bool = False
    run: int = 1  # pixels in a row, with no padding between them

    @property
    def width(self) -> int:
        return round_up(self.value.width * self.run)

    @property
    def lines(self) -> int:
        lines = round_up(self.width * self.type.value, LINE) // LINE
        if self.type is Type.I8:
            return lines + 1  # for the row's range
        # An odd stride spreads rows over cache sets.
        return lines if self.tiled or self.run > 1 else lines | 1

    @property
    def height(self) -> _native.Height:
        if self.value.rows is Rows.PIXELS:
            return _native.Height(_native.Rows.SEQUENCES, -(-self.value.pixels // self.run))
        return _native.Height(_native.Rows[self.value.rows.name], 1)

    def bytes_of(self, program: Program, items: int) -> int:
        rows = items * -(-program.rows_of_each(self.value) // self.run)
        return round_up(rows, BAND if self.tiled else 1) * self.lines * LINE

    def token_bytes(self, program: Program) -> int:
        """Its share of the arena, which has room for a whole number of bands of tokens."""
        if program.form is None:
            return self.lines * LINE
        # Rounding repeats after a band of items, and counts for less each time.
        most = max(
            -(-self.bytes_of(program, items) // round_up(items * program.max_length, BAND))
            for items in range(1, BAND + 1)
        )
        return round_up(most, LINE // BAND)


@dataclass(frozen=True)
class Step:
    op: Op | None  # None converts from one buffer to others
    inputs: list[Buffer]
    outputs: list[Buffer]


def choose_buffers(program: Program, types: Types, result: Buffer) -> list[Step]:
    fed = {op.out for op in program.ops if isinstance(op, Feed)}
    reads = {op: _needs(op, types, program.paged, fed) for op in program.ops}
    wanted: dict[Value, list[Buffer]] = defaultdict(list)
    for need in dict.fromkeys([result, *(need for needs in reads.values() for need in needs)]):
        if isinstance(need, Buffer):
            wanted[need.value].append(need)

    # An op that can read any buffer takes one that is there anyway. But what a plain result is
    # made of is not rounded on its way there: scores would tie.
    def settle(op: Op, value: Value) -> Buffer:
        exact = not isinstance(op, Conv) and Buffer(op.out) in wanted[op.out]
        least = Type.F32 if exact else types.conv
        for buffer in wanted[value]:
            if buffer.type.value >= least.value and buffer.run == 1:
                return buffer
        wanted[value].append(Buffer(value, least, tiled=is_multiplied(op)))
        return wanted[value][-1]

    inputs = {
        op: [need if isinstance(need, Buffer) else settle(op, need) for need in reads[op]]
        for op in reversed(program.ops)
    }
    return [
        step
        for op in program.ops
        for step in _steps(op, inputs[op], wanted[op.out] or [Buffer(op.out)], types)
    ]


def choose_homes(steps: list[Step], result: Buffer) -> dict[Buffer, Buffer]:
    """The buffer whose memory each one has. A Norm writes over a residual that it is last to read,
    which saves a group's L2 a matrix."""
    last_reader = {buffer: step for step in steps for buffer in step.inputs}
    homes: dict[Buffer, Buffer] = {}
    for step in steps:
        homes |= {buffer: buffer for buffer in step.outputs}
        if isinstance(step.op, Norm) and step.op.residual is not None:
            residual, out = Buffer(step.op.residual), Buffer(step.op.out)
            if (
                last_reader[residual] is step
                and out in step.outputs
                and result not in (residual, out)
            ):
                homes[out] = homes[residual]
    return homes


def _needs(op: Op, types: Types, paged: bool, fed: set[Value]) -> list[Buffer | Value]:
    """A bare value may be f32 or bf16, in either layout."""
    if isinstance(op, Linear):  # x for each run, and then the gate and the residual
        forms = (
            Buffer(op.x, types.of(op, run), tiled=run[0].format is Format.F32)
            for run in runs_of(op.weight)
        )
        return [*forms, *map(Buffer, op.inputs[1:])]
    if isinstance(op, Attention) and not paged:
        return [Buffer(op.qkv, types.attention, tiled=True)]
    if isinstance(op, Conv) and is_multiplied(op):
        x, run = op.x, 1
        if x in fed and x.width < round_up(1) and x.pixels > 1:
            run = round_up(min(_RUN_NUMBERS // x.width, x.pixels))
        tiled = bundles_of(op, types.conv, may_pad=run == 1).in_lines
        return [Buffer(x, types.conv, tiled, run), *op.inputs[1:]]
    if isinstance(op, Conv | WindowPool | Scale | Join | Flatten):
        return [*op.inputs]
    return [Buffer(value) for value in op.inputs]


def _steps(op: Op, inputs: list[Buffer], outputs: list[Buffer], types: Types) -> list[Step]:
    if isinstance(op, Linear | Attention) or is_multiplied(op):
        # These write blocks, not rows: they fill one buffer, and cannot quantize it.
        direct = max(outputs, key=lambda buffer: buffer.type.value)
        if direct.type is Type.I8:
            direct = Buffer(op.out, types.attention)
        others = [buffer for buffer in outputs if buffer != direct]
        return [Step(op, inputs, [direct]), *_row_steps(None, [direct], others)]
    return _row_steps(op, inputs, outputs)


def _row_steps(op: Op | None, inputs: list[Buffer], outputs: list[Buffer]) -> list[Step]:
    """A step fills a few buffers, which have the same rows."""
    single, most = [buffer for buffer in outputs if buffer.run == 1], _native.MOST_OUTPUTS
    parts = [single[first : first + most] for first in range(0, len(single), most)]
    parts += [[buffer] for buffer in outputs if buffer.run > 1]
    return [Step(op, inputs, part) for part in parts]
