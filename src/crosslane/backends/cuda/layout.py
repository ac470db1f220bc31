"""What a Program takes of a device's memory, and in which types."""

import numpy as np
import torch

from crosslane.backends.cuda import chains
from crosslane.backends.cuda.fp8 import Scales, scales_of
from crosslane.backends.cuda.kernels.draw import notes_floats
from crosslane.backends.cuda.kernels.fp8_linear import FP8
from crosslane.backends.cuda.kernels.matmul import parts_floats
from crosslane.backends.cuda.kernels.paged import scratch_floats
from crosslane.backends.cuda.matrices import Run, runs_of
from crosslane.backends.cuda.memory import aligned
from crosslane.backends.cuda.staging import Bucket
from crosslane.errors import DeviceError
from crosslane.program import (
    PAGE_TOKENS,
    Attention,
    Conv,
    Embed,
    Feed,
    Floats,
    Input,
    Linear,
    Lookup,
    Norm,
    Op,
    Patches,
    Pick,
    Pool,
    Program,
    Rope,
    Rows,
    Scale,
    Stored,
    Value,
)
from crosslane.program.arena import plan_arena

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

Buffer = tuple[Value, torch.dtype]


def page_bytes(program: Program, precision: str) -> int:
    return DTYPES[precision].itemsize * PAGE_TOKENS * program.cached_width


class Layout:
    """The type of each value and its place in the arena, for batches up to `largest`."""

    def __init__(self, program: Program, precision: str, largest: Bucket, pages: int = 0) -> None:
        if max(largest.rows(op.out) * op.out.width for op in program.ops) >= 2**31:
            raise DeviceError(
                f"{largest.tokens} tokens of this model overflow the kernels' indices"
            )
        self.largest, self.pages, self.paged = largest, pages, program.paged
        self.fp8 = Scales()
        if precision == "fp8":
            self.fp8, precision = scales_of(program), "fp16"  # for the rest
        self.dtype = DTYPES[precision]
        self._only_fp32 = _residual_stream(program)
        # The 8 bits of bf16 are too few for the residual stream, so norms write it in fp32 too.
        normed = {
            op.out for op in program.ops if isinstance(op, Norm) and op.out.rows is Rows.TOKENS
        }
        self._also_fp32 = normed if precision == "bf16" and not self._only_fp32 else set()

        used = {
            op.out: [form for value in (op.out, *op.inputs) for form in self.forms(value)]
            for op in program.ops
        }
        self.chains: list[tuple[Value, ...]] = []  # by the values that their ops write
        if largest.tokens >= chains.LEAST_ROWS:
            for linears, norm in chains.chains_of(program, self._types, self.is_tuned):
                self.chains.append((*(op.out for op in linears), norm.out))
                # A fused kernel still reads this while it writes the Norm's result.
                used[norm.out].append(self.forms(linears[0].x)[0])
        uses = list(used.values())
        self.sizes = {
            (value, dtype): largest.rows(value) * value.width * dtype.itemsize
            for use in uses
            for value, dtype in use
        }
        self.offsets, self.arena_bytes = plan_arena(
            uses, {buffer: aligned(size) for buffer, size in self.sizes.items()}
        )
        cached = [op for op in program.ops if self.paged and isinstance(op, Attention)]
        self.scratch = max((scratch_floats(op.heads, op.head_width) for op in cached), default=0)
        if (logits := program.output).rows is Rows.PICKS:
            self.scratch = max(self.scratch, notes_floats(largest.sequences, logits.width))
        for op in program.ops:
            if isinstance(op, Linear) and not self.is_tuned(op):
                floats = parts_floats(largest.rows(op.out), op.x.width, op.out.width)
                self.scratch = max(self.scratch, floats)
        self.staged = 0 if self.paged else largest.size  # a step is read where it arrives
        self.working_bytes = sum(
            map(aligned, (self.arena_bytes, 4 * self.staged, 4 * self.scratch))
        )
        weights = (a.size * dtype.itemsize for op in program.ops for a, dtype in self.weights(op))
        runs = {run for runs in self.runs(program).values() for run in runs}
        self.total_bytes = (
            self.working_bytes
            + sum(map(aligned, weights))
            + sum(run.device_bytes for run in runs)
            + pages * page_bytes(program, precision)
        )

    def forms(self, value: Value) -> list[Buffer]:
        """The form that multiplies read comes first, and the most precise last."""
        own = value, torch.float32 if value in self._only_fp32 else self.computes_in(value)
        if value in self.fp8.values:
            return [(value, FP8), own] if value in self.fp8.also_wide else [(value, FP8)]
        return [own, (value, torch.float32)] if value in self._also_fp32 else [own]

    def _types(self, value: Value) -> list[torch.dtype]:
        return [dtype for _, dtype in self.forms(value)]

    def factor(self, form: Buffer) -> float | None:
        """What a value is multiplied by, to be stored in this form."""
        value, dtype = form
        return 1 / self.fp8.values[value] if dtype == FP8 else None

    def computes_in(self, value: Value) -> torch.dtype:
        """The type of the weights, and of the multiplies, that give `value`."""
        return torch.float32 if value.rows is Rows.SEQUENCES else self.dtype

    def is_tuned(self, op: Linear) -> bool:
        """Whether it is a dense multiply in one type, which `kernels/linear.py` can do."""
        if op.out in self.fp8.weights:
            return True
        is_dense = op.gate is None and not (self.paged or isinstance(op.weight, Stored))
        return is_dense and self.forms(op.x)[0][1] == self.computes_in(op.out)

    def weights(self, op: Op) -> list[tuple[Floats, torch.dtype]]:
        """Those that are not in `runs`."""
        dtype = self.computes_in(op.out)
        match op:
            case Embed():
                return [(op.words, dtype), (op.types, dtype), (op.positions, dtype)]
            case Norm():
                return [(op.weight, torch.float32), (op.bias, torch.float32)]
            case Linear() if op.out in self.fp8.weights:
                scale, values = self.fp8.weights[op.out], self.fp8.values
                before, after = scale * values[op.x], 1 / values.get(op.out, 1)
                factors = [(np.array(each, np.float32), torch.float32) for each in (before, after)]
                return [(np.asarray(op.weight) / scale, FP8), (op.bias, dtype), *factors]
            case Linear() if self.is_tuned(op):
                assert not isinstance(op.weight, Stored)
                return [(op.weight, dtype), (op.bias, dtype)]
            case Linear():
                return [(op.bias, torch.float32)]
            case Conv():
                return [(op.weight, dtype), (op.bias, dtype)]
            case Feed() | Scale():
                return [(op.scale, torch.float32), (op.shift, torch.float32)]
            case Patches():
                return [(op.table, torch.float32)]
            case Rope():
                return [(a, torch.float32) for a in (op.frequencies, op.norms) if a is not None]
            case Attention() if op.distance_bias is not None:
                return [(op.distance_bias, torch.float32)]
        return []

    def runs(self, program: Program) -> dict[Value, list[Run]]:
        """The matrices of the ops that read them with `kernels/matrix.py`."""
        stored = {}
        for op in program.ops:
            if isinstance(op, Lookup):
                stored[op.out] = op.words
            elif isinstance(op, Linear) and not self.is_tuned(op):
                weight = op.weight
                stored[op.out] = weight if isinstance(weight, Stored) else Stored.of(weight)
        return runs_of({out: (weight, self.computes_in(out)) for out, weight in stored.items()})


def _residual_stream(program: Program) -> set[Value]:
    """That of a pre-norm model, and its ends. It grows with each layer, past what fp16 can hold."""
    added = [op for op in program.ops if isinstance(op, Linear) and op.residual is not None]
    added = [op for op in added if op.out.rows is not Rows.PIXELS]
    if not (added or program.paged):
        return set()
    stream = {program.output, *(op.out for op in added), *(op.residual for op in added)}
    for op in program.ops:
        if isinstance(op, Input | Lookup | Pick):
            stream.add(op.out)
        elif isinstance(op, Pool):
            stream.add(op.x)
        elif isinstance(op, Norm):
            stream.add(op.residual)
    return {value for value in stream if value is not None and value.rows is not Rows.PIXELS}
