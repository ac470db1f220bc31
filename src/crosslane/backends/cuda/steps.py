"""Each op as a step: what turns it into kernel launches, for a bucket."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crosslane.backends.cuda.item_buckets import EVERY, LIVE, ItemBucket
from crosslane.backends.cuda.kernels import chain, conv, fp8_linear, linear, matmul
from crosslane.backends.cuda.kernels.attention import attention
from crosslane.backends.cuda.kernels.embed import embed
from crosslane.backends.cuda.kernels.gather import gather
from crosslane.backends.cuda.kernels.items import feed, join, patches
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.kernels.matrix import Matrix
from crosslane.backends.cuda.kernels.norm import norm
from crosslane.backends.cuda.kernels.operands import Candidate, Tunable
from crosslane.backends.cuda.kernels.paged import Cached, paged_attention
from crosslane.backends.cuda.kernels.pool import pool
from crosslane.backends.cuda.kernels.rope import Turn, rope
from crosslane.backends.cuda.kernels.scale import scale
from crosslane.backends.cuda.kernels.softmax import softmax
from crosslane.backends.cuda.kernels.window import window_pool
from crosslane.backends.cuda.layout import Buffer, Layout
from crosslane.backends.cuda.paging import StepBucket, StepFields
from crosslane.backends.cuda.staging import Bucket, Fields
from crosslane.program import (
    Attention,
    Conv,
    Embed,
    Feed,
    Flatten,
    Format,
    Input,
    ItemOp,
    Join,
    Linear,
    Lookup,
    Norm,
    Op,
    Patches,
    Pick,
    Pool,
    Rope,
    Rows,
    Scale,
    Softmax,
    Value,
    WindowPool,
)

# Where each is in `Fields.counts`.
_COUNTS = {Rows.TOKENS: 0, Rows.SEQUENCES: 1, Rows.PICKS: 4, Rows.PIXELS: EVERY}

Choose = Callable[[Tunable], Candidate]


@dataclass(frozen=True)
class Pass:
    """A forward pass over one bucket, as it is being lowered."""

    layout: Layout
    buffers: Mapping[Buffer, Tensor]
    scratch: Tensor
    bucket: Bucket
    fields: Fields[Tensor]
    payload: Tensor  # the words that follow the fields in the port
    choose: Choose

    def view(self, value: Value) -> Tensor:
        return self.buffers[self.layout.forms(value)[0]][: self.bucket.rows(value)]

    def best(self, value: Value) -> Tensor:
        """The value in the most precise form that it has."""
        return self.buffers[self.layout.forms(value)[-1]][: self.bucket.rows(value)]

    def optional(self, value: Value | None) -> Tensor | None:
        return None if value is None else self.best(value)

    def image(self, value: Value) -> Tensor:
        return self.view(value).view(-1, *value.grid, value.width)

    def live(self, value: Value) -> Tensor:
        """Where a kernel finds how many of the value's rows this batch has."""
        return self.fields.counts[_COUNTS[value.rows] :]

    def tuned(self, operands: Tunable) -> list[Launch]:
        return [self.choose(operands).bind(operands)]


# An op with its weights on the device. It keeps no hold on the Program's own arrays.
Step = Callable[[Pass], list[Launch]]


def step_of(
    op: Op, layout: Layout, weights: list[Tensor], matrices: list[Matrix], cache: Tensor | None
) -> Step:
    out, inputs = op.out, op.inputs
    factor = layout.factor(layout.forms(out)[0])
    match op:
        case Input():
            return lambda _: []
        case Embed():
            return lambda p: [embed(p.view(out), weights, p.fields.tokens, p.fields.counts)]
        case Lookup():
            (words,) = matrices
            return lambda p: [gather(p.view(out), words, p.fields.tokens[0], p.fields.counts)]
        case Pick():

            def pick_step(p: Pass) -> list[Launch]:
                assert isinstance(p.fields, StepFields)
                x = Matrix(Format.F32, out.width, p.best(inputs[0]))
                return [gather(p.view(out), x, p.fields.picks, p.live(out))]

            return pick_step
        case Norm():
            how, residual = (weights[0], weights[1], op.epsilon, op.centred, factor), op.residual
            copy = out if len(layout.forms(out)) > 1 else None
            return lambda p: [
                norm(p.view(out), p.optional(copy), p.best(inputs[0]), p.optional(residual), *how)
            ]
        case Linear():
            return _linear_step(op, layout, weights, matrices)
        case Rope():
            turn = Turn(op.heads, op.kv_heads, op.magnitude, op.epsilon, *weights)
            return lambda p: [rope(p.view(out), p.best(inputs[0]), p.fields.tokens[2], turn)]
        case Attention() if cache is not None:
            layer = Cached(op.heads, op.kv_heads, op.scale, op.behind, cache)

            def paged_step(p: Pass) -> list[Launch]:
                assert isinstance(p.bucket, StepBucket)
                assert isinstance(p.fields, StepFields)
                qkv = p.view(inputs[0])
                return paged_attention(p.view(out), qkv, layer, p.scratch, p.bucket, p.fields)

            return paged_step
        case Attention():
            heads = op.heads, op.scale, weights[0] if weights else None, (op.behind, op.ahead)

            def attention_step(p: Pass) -> list[Launch]:
                tiles = p.fields.tiles, p.fields.counts, p.bucket.tile_rows
                return [attention(p.view(out), p.view(inputs[0]), *heads, *tiles, factor)]

            return attention_step
        case Pool():
            modes = op.modes
            return lambda p: [
                pool(columns, p.best(inputs[0]), mode, p.fields.offsets, p.fields.counts)
                for mode, columns in zip(modes, p.view(out).chunk(len(modes), 1), strict=True)
            ]
    return _item_step(op, weights)


def chain_step(ops: Sequence[tuple[Op, list[Tensor]]], layout: Layout) -> Step:
    """For the ops of one of `Layout.chains`, each with its weights."""
    *linears, (last, (gain, shift)) = ops
    assert isinstance(last, Norm)
    assert last.residual is not None
    dense = [_dense(op, weights) for op, weights in linears if isinstance(op, Linear)]
    out, residual, epsilon = last.out, last.residual, last.epsilon
    factor = layout.factor(layout.forms(out)[0])

    def step(p: Pass) -> list[Launch]:
        operands = tuple(each(p) for each in dense)
        return p.tuned(
            chain.Operands(
                operands, tuple(map(p.choose, operands)), p.best(out), p.best(residual), gain,
                shift, epsilon, None if factor is None else p.view(out), factor,
            )
        )  # fmt: skip

    return step


def _dense(op: Linear, weights: list[Tensor]) -> Callable[[Pass], linear.Operands]:
    out, x, activation, residual = op.out, op.x, op.activation, op.residual
    weight, bias, *factors = weights
    kind = fp8_linear.Operands if factors else linear.Operands
    return lambda p: kind(
        p.view(out), p.view(x), weight, bias, activation, p.optional(residual), False, *factors
    )


def _linear_step(op: Linear, layout: Layout, weights: list[Tensor], matrices: list[Matrix]) -> Step:
    out, x, activation, gate, residual = op.out, op.x, op.activation, op.gate, op.residual
    if layout.is_tuned(op):
        operands = _dense(op, weights)
        return lambda p: p.tuned(operands(p))

    def step(p: Pass) -> list[Launch]:
        whole = matmul.Operands(
            p.view(out), p.view(x), matrices[0], weights[0], activation, p.optional(gate),
            p.optional(residual), p.live(out), p.scratch, layout.computes_in(out),
        )  # fmt: skip
        launches, first = [], 0
        for matrix in matrices:
            launches += p.tuned(whole.part(matrix, first))
            first += len(matrix)
        return launches

    return step


def _item_step(op: ItemOp, weights: list[Tensor]) -> Step:
    out, inputs = op.out, op.inputs
    match op:
        case Feed():
            planar, own = op.planar, slice(op.offset, op.offset + out.pixels * out.width)
            return lambda p: [
                feed(
                    p.view(out), _items(p)[:, own], planar, weights[0], weights[1],
                    p.fields.counts[LIVE:],
                )
            ]  # fmt: skip
        case Conv():
            rest = weights[0], weights[1], op.window, op.groups, op.activation
            return lambda p: p.tuned(
                conv.Operands(p.image(out), p.image(inputs[0]), *rest, *map(p.image, inputs[1:]))
            )
        case WindowPool():
            how = op.window, op.mode, op.counts_padding
            return lambda p: [window_pool(p.image(out), p.image(inputs[0]), *how)]
        case Scale():
            factor = weights[0] if (op.scale != 1).any() else None
            affine = factor, weights[1] if op.shift.any() else None, op.activation
            residual, gate = op.residual, op.gate
            return lambda p: [
                scale(
                    p.view(out), p.view(inputs[0]), *affine, p.optional(residual), p.optional(gate)
                )
            ]
        case Softmax():
            log = op.log
            return lambda p: [softmax(p.view(out), p.view(inputs[0]), log)]
        case Join():
            return lambda p: join(p.view(out), [p.view(part) for part in inputs])
        case Flatten():
            return lambda p: [scale(p.view(out), p.view(inputs[0]))]
        case Patches():
            return lambda p: [patches(p.view(out), p.view(inputs[0]), weights[0])]


def _items(p: Pass) -> Tensor:
    assert isinstance(p.bucket, ItemBucket)
    form, count = p.bucket.form, p.bucket.sequences
    numbers = p.payload.view(torch.uint8 if form.dtype is np.uint8 else torch.float32)
    return numbers[: count * form.size].view(count, -1)
