"""From a Program to kernel launches over one arena. Nothing here needs a real GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.attention import attention
from crosslane.backends.cuda.kernels.embed import embed
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.kernels.linear import Candidate, Operands
from crosslane.backends.cuda.kernels.norm import norm
from crosslane.backends.cuda.kernels.pool import pool
from crosslane.backends.cuda.kernels.transfer import transfer
from crosslane.backends.cuda.memory import Block, aligned
from crosslane.backends.cuda.staging import Bucket, Fields
from crosslane.errors import DeviceError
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

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

_SLACK = 1.1  # so that a norm does not get a slice of its own

Choose = Callable[[Operands], Candidate]
_Buffer = tuple[Value, torch.dtype]
# An op with its weights on the device. It keeps no hold on the Program's own arrays.
_Step = Callable[[Bucket, Fields[Tensor], Choose], list[Launch]]


@dataclass(frozen=True)
class Span:
    """A Program, or one side of a cut of it, by the values that it takes and writes."""

    input: Value | None
    values: tuple[Value, ...]

    @classmethod
    def of(cls, program: Program) -> Self:
        return cls(program.input, tuple(op.out for op in program.ops))

    @property
    def output(self) -> Value:
        return self.values[-1]

    def words(self, bucket: Bucket) -> tuple[int, int]:
        """The most 32-bit words that go up and come down. The Input's rows follow the fields."""
        rows_in = 0 if self.input is None else bucket.rows(self.input.rows) * self.input.width
        return bucket.size + rows_in, bucket.rows(self.output.rows) * self.output.width


@dataclass(frozen=True)
class Slicing:
    """How an offline pass is cut up, so that it can be suspended."""

    flops: float  # the most between two checkpoints
    checkpoint: Launch
    end: Launch


def flops_per_token(op: Op) -> float:
    """An op that is bound by memory takes about as long as half of a square multiply."""
    if op.out.rows is not Rows.TOKENS:
        return 0
    return 2 * op.weight.size if isinstance(op, Linear) else op.out.width**2


class Layout:
    """The type of each value and its place in the arena, for batches up to `largest`."""

    def __init__(self, program: Program, precision: str, largest: Bucket) -> None:
        if largest.tokens * max(op.out.width for op in program.ops) >= 2**31:
            raise DeviceError(
                f"{largest.tokens} tokens of this model overflow the kernels' indices"
            )
        self.largest = largest
        self._dtype = DTYPES[precision]
        # The 8 bits of bf16 are too few for the residual stream, so norms write it in fp32 too.
        normed = {
            op.out for op in program.ops if isinstance(op, Norm) and op.out.rows is Rows.TOKENS
        }
        self._also_fp32 = normed if precision == "bf16" else set()

        uses = [[b for v in (op.out, *op.inputs) for b in self.forms(v)] for op in program.ops]
        self.sizes = {
            (value, dtype): largest.rows(value.rows) * value.width * dtype.itemsize
            for use in uses
            for value, dtype in use
        }
        self.offsets, self.arena_bytes = plan_arena(
            uses, {buffer: aligned(size) for buffer, size in self.sizes.items()}
        )
        weights = (a.size * dtype.itemsize for op in program.ops for a, dtype in self.weights(op))
        self.working_bytes = aligned(self.arena_bytes) + aligned(4 * largest.size)
        self.total_bytes = self.working_bytes + sum(map(aligned, weights))

    def forms(self, value: Value) -> list[_Buffer]:
        """The form that multiplies read comes first, and the most precise last."""
        own = value, self._dtype if value.rows is Rows.TOKENS else torch.float32
        return [own, (value, torch.float32)] if value in self._also_fp32 else [own]

    def weights(self, op: Op) -> list[tuple[Floats, torch.dtype]]:
        _, dtype = self.forms(op.out)[0]
        match op:
            case Embed():
                return [(op.words, dtype), (op.types, dtype), (op.positions, dtype)]
            case Norm():
                return [(op.weight, torch.float32), (op.bias, torch.float32)]
            case Linear():
                return [(op.weight, dtype), (op.bias, dtype)]
            case Attention() if op.distance_bias is not None:
                return [(op.distance_bias, torch.float32)]
        return []


class Lowered:
    """A Program's weights and buffers on a device. Each bucket uses the start of each buffer."""

    def __init__(
        self, program: Program, layout: Layout, block: Block, like: Self | None = None
    ) -> None:
        """It shares the weights of `like`."""
        self._layout = layout
        arena = block.take(layout.arena_bytes, torch.uint8)
        self._buffers = {
            (value, dtype): arena[at : at + layout.sizes[value, dtype]]
            .view(dtype)
            .view(-1, value.width)
            for (value, dtype), at in layout.offsets.items()
        }
        self._staged = block.take(layout.largest.size, torch.int32)
        self._weights: list[list[Tensor]] = (
            like._weights
            if like
            else [[block.upload(*weight) for weight in layout.weights(op)] for op in program.ops]
        )
        weighted = zip(program.ops, self._weights, strict=True)
        self._steps = {op.out: self._step(op, weights) for op, weights in weighted}
        self._flops = {op.out: flops_per_token(op) for op in program.ops}

    def launches(
        self,
        span: Span,
        bucket: Bucket,
        source: Tensor,
        sink: Tensor,
        choose: Choose,
        slicing: Slicing | None = None,
    ) -> list[Launch]:
        """A forward pass, from the batch that is staged in `source` to its result in `sink`."""
        fields = bucket.fields(self._staged)

        def live(value: Value) -> Tensor:
            return fields.counts[0 if value.rows is Rows.TOKENS else 1 :]

        launches = [slicing.checkpoint] if slicing else []
        launches.append(transfer(self._staged, source[: bucket.size]))
        if span.input is not None:
            rows = source[bucket.size : span.words(bucket)[0]].view(torch.float32)
            rows = rows.view(-1, span.input.width)
            forms = self._layout.forms(span.input)
            launches += [transfer(self._buffers[form], rows, live(span.input)) for form in forms]
        in_slice = 0.0
        for value in span.values[span.input is not None :]:
            flops = self._flops[value] * bucket.tokens
            if slicing and flops and in_slice + flops > _SLACK * slicing.flops:
                launches.append(slicing.checkpoint)
                in_slice = 0
            in_slice += flops
            launches += self._steps[value](bucket, fields, choose)
        launches.append(transfer(sink, self._best(span.output, bucket), live(span.output)))
        return [*launches, slicing.end] if slicing else launches

    def _step(self, op: Op, weights: list[Tensor]) -> _Step:
        out, inputs, view, best = op.out, op.inputs, self._view, self._best
        match op:
            case Input():
                return lambda *_: []
            case Embed():
                return lambda b, f, _: [embed(view(out, b), weights, f.tokens, f.counts)]
            case Norm():
                affine = weights[0], weights[1], op.epsilon
                two_forms = len(self._layout.forms(out)) > 1

                def norm_step(b: Bucket, *_: object) -> list[Launch]:
                    copy = best(out, b) if two_forms else None
                    residual = best(inputs[1], b) if len(inputs) > 1 else None
                    return [norm(view(out, b), copy, best(inputs[0], b), residual, *affine)]

                return norm_step
            case Linear():
                rest = weights[0], weights[1], op.activation

                def linear_step(b: Bucket, _: object, choose: Choose) -> list[Launch]:
                    operands = Operands(view(out, b), view(inputs[0], b), *rest)
                    return [choose(operands).bind(operands)]

                return linear_step
            case Attention():
                heads = op.heads, op.scale, weights[0] if weights else None
                return lambda b, f, _: [
                    attention(
                        view(out, b), view(inputs[0], b), *heads, f.tiles, f.counts, b.tile_rows
                    )
                ]
            case Pool():
                modes = op.modes
                return lambda b, fields, _: [
                    pool(columns, best(inputs[0], b), mode, fields.offsets, fields.counts)
                    for mode, columns in zip(modes, view(out, b).chunk(len(modes), 1), strict=True)
                ]

    def _view(self, value: Value, bucket: Bucket) -> Tensor:
        return self._buffers[self._layout.forms(value)[0]][: bucket.rows(value.rows)]

    def _best(self, value: Value, bucket: Bucket) -> Tensor:
        """The value in the most precise form that it has."""
        return self._buffers[self._layout.forms(value)[-1]][: bucket.rows(value.rows)]
