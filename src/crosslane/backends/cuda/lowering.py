"""From a Program to kernel launches over one arena. Nothing here needs a real GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.attention import attention
from crosslane.backends.cuda.kernels.embed import embed
from crosslane.backends.cuda.kernels.gather import gather
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.kernels.linear import Candidate, Operands
from crosslane.backends.cuda.kernels.matmul import Epilogue, matmul
from crosslane.backends.cuda.kernels.matrix import Matrix
from crosslane.backends.cuda.kernels.norm import norm
from crosslane.backends.cuda.kernels.paged import Cached, paged_attention
from crosslane.backends.cuda.kernels.pool import pool
from crosslane.backends.cuda.kernels.rope import Turn, rope
from crosslane.backends.cuda.kernels.transfer import transfer
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.memory import Block
from crosslane.backends.cuda.paging import StepBucket, StepFields
from crosslane.backends.cuda.staging import Bucket, Fields
from crosslane.program import (
    PAGE_TOKENS,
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

_SLACK = 1.1  # so that a norm does not get a slice of its own
_RIDGE = 192  # rows. A multiply of fewer takes as long, since it must still read its weights.
_COUNTS = {Rows.TOKENS: 0, Rows.SEQUENCES: 1, Rows.PICKS: 4}  # where each is in `Fields.counts`

Choose = Callable[[Operands], Candidate]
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
    if op.out.rows is Rows.SEQUENCES:
        return 0
    return 2 * op.weight.size if isinstance(op, Linear) else op.out.width**2


class Lowered:
    """A Program's weights and buffers on a device. Each bucket uses the start of each buffer."""

    def __init__(
        self, program: Program, layout: Layout, block: Block, like: Self | None = None
    ) -> None:
        """It shares the weights and the cache of `like`."""
        self._layout, self.largest = layout, layout.largest
        arena = block.take(layout.arena_bytes, torch.uint8)
        self._buffers = {
            (value, dtype): arena[at : at + layout.sizes[value, dtype]]
            .view(dtype)
            .view(-1, value.width)
            for (value, dtype), at in layout.offsets.items()
        }
        self._staged = block.take(layout.staged, torch.int32)
        self._scratch = block.take(layout.scratch, torch.float32)
        self._weights: list[list[Tensor]] = (
            like._weights
            if like
            else [[block.upload(*weight) for weight in layout.weights(op)] for op in program.ops]
        )
        self._matrices: dict[Value, list[Matrix]] = (
            like._matrices if like else _upload(program, layout, block)
        )
        self._caches: dict[Value, Tensor] = (
            like._caches if like else _caches(program, layout, block)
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
        paged = self._layout.paged
        fields = bucket.fields(source if paged else self._staged)
        launches = [slicing.checkpoint] if slicing else []
        if not paged:
            launches.append(transfer(self._staged, source[: bucket.size]))
        if span.input is not None:
            rows = source[bucket.size : span.words(bucket)[0]].view(torch.float32)
            live = None  # a step comes with zeros for its other rows
            if not paged:
                rows, live = rows.view(-1, span.input.width), _live(span.input, fields)
            forms = self._layout.forms(span.input)
            launches += [transfer(self._buffers[form], rows, live) for form in forms]
        in_slice = 0.0
        for value in span.values[span.input is not None :]:
            flops = self._flops[value] * max(bucket.rows(value.rows), _RIDGE if paged else 0)
            if slicing and flops and in_slice + flops > _SLACK * slicing.flops:
                launches.append(slicing.checkpoint)
                in_slice = 0
            in_slice += flops
            launches += self._steps[value](bucket, fields, choose)
        launches.append(transfer(sink, self._best(span.output, bucket), _live(span.output, fields)))
        return [*launches, slicing.end] if slicing else launches

    def _step(self, op: Op, weights: list[Tensor]) -> _Step:
        out, inputs, view, best = op.out, op.inputs, self._view, self._best
        match op:
            case Input():
                return lambda *_: []
            case Embed():
                return lambda b, f, _: [embed(view(out, b), weights, f.tokens, f.counts)]
            case Lookup():
                (words,) = self._matrices[out]
                return lambda b, f, _: [gather(view(out, b), words, f.tokens[0], f.counts)]
            case Pick():

                def pick_step(b: Bucket, f: Fields[Tensor], _: object) -> list[Launch]:
                    assert isinstance(f, StepFields)
                    x = Matrix(Format.F32, out.width, best(inputs[0], b))
                    return [gather(view(out, b), x, f.picks, _live(out, f))]

                return pick_step
            case Norm():
                affine = weights[0], weights[1], op.epsilon, op.centred
                two_forms = len(self._layout.forms(out)) > 1

                def norm_step(b: Bucket, *_: object) -> list[Launch]:
                    copy = best(out, b) if two_forms else None
                    residual = best(inputs[1], b) if len(inputs) > 1 else None
                    return [norm(view(out, b), copy, best(inputs[0], b), residual, *affine)]

                return norm_step
            case Linear() if not self._layout.is_tuned(op):
                return self._matmul_step(op, weights[0])
            case Linear():
                rest = weights[0], weights[1], op.activation

                def linear_step(b: Bucket, _: object, choose: Choose) -> list[Launch]:
                    operands = Operands(view(out, b), view(inputs[0], b), *rest)
                    return [choose(operands).bind(operands)]

                return linear_step
            case Rope():
                turn = Turn(op.heads, op.kv_heads, op.magnitude, op.epsilon, *weights)
                return lambda b, f, _: [rope(view(out, b), best(inputs[0], b), f.tokens[2], turn)]
            case Attention() if self._layout.paged:
                layer = Cached(op.heads, op.kv_heads, op.scale, op.behind, self._caches[out])

                def paged_step(b: Bucket, f: Fields[Tensor], _: object) -> list[Launch]:
                    assert isinstance(b, StepBucket)
                    assert isinstance(f, StepFields)
                    qkv = view(inputs[0], b)
                    return paged_attention(view(out, b), qkv, layer, self._scratch, b, f)

                return paged_step
            case Attention():
                heads = op.heads, op.scale, weights[0] if weights else None, (op.behind, op.ahead)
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

    def _matmul_step(self, op: Linear, bias: Tensor) -> _Step:
        out, x, activation, others = op.out, op.x, op.activation, (op.gate, op.residual)
        matrices, dtype = self._matrices[out], self._layout.computes_in(out)

        def step(b: Bucket, f: Fields[Tensor], _: object) -> list[Launch]:
            gate, residual = (None if value is None else self._best(value, b) for value in others)
            epilogue = Epilogue(bias, activation, gate, residual)
            y = self._view(out, b)
            return matmul(y, self._view(x, b), matrices, epilogue, _live(out, f), dtype)

        return step

    def _view(self, value: Value, bucket: Bucket) -> Tensor:
        return self._buffers[self._layout.forms(value)[0]][: bucket.rows(value.rows)]

    def _best(self, value: Value, bucket: Bucket) -> Tensor:
        """The value in the most precise form that it has."""
        return self._buffers[self._layout.forms(value)[-1]][: bucket.rows(value.rows)]


def _live(value: Value, fields: Fields[Tensor]) -> Tensor:
    """Where a kernel finds how many of the value's rows this batch has."""
    return fields.counts[_COUNTS[value.rows] :]


def _upload(program: Program, layout: Layout, block: Block) -> dict[Value, list[Matrix]]:
    runs = layout.runs(program)
    distinct = dict.fromkeys(run for each in runs.values() for run in each)
    uploaded = {run: run.upload(block) for run in distinct}
    return {value: [uploaded[run] for run in each] for value, each in runs.items()}


def _caches(program: Program, layout: Layout, block: Block) -> dict[Value, Tensor]:
    tokens = layout.pages * PAGE_TOKENS
    return {
        op.out: block.take(tokens * (op.qkv.width - op.out.width), layout.dtype)
        for op in program.ops
        if layout.paged and isinstance(op, Attention)
    }
