"""From a Program to kernel launches over one arena. Nothing here needs a real GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from crosslane.backends.cuda import capabilities, chains
from crosslane.backends.cuda.item_buckets import LIVE, ItemBucket
from crosslane.backends.cuda.kernels import chain, fp8_linear, matmul
from crosslane.backends.cuda.kernels.draw import draw
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.kernels.matrix import Matrix
from crosslane.backends.cuda.kernels.operands import Candidate, Tunable
from crosslane.backends.cuda.kernels.transfer import transfer
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.memory import Block
from crosslane.backends.cuda.own.calls import Own
from crosslane.backends.cuda.own.contest import Contest
from crosslane.backends.cuda.paging import StepFields
from crosslane.backends.cuda.persistent.phases import Weights
from crosslane.backends.cuda.staging import Bucket
from crosslane.backends.cuda.steps import Choose, Pass, Step, chain_step, step_of
from crosslane.program import PAGE_TOKENS, Attention, Conv, Linear, Op, Program, Rows, Value

_SLACK = 1.1  # so that a chain is not cut for its norm's sake
# The most of a slice that several launches may share. A persistent kernel that starts between two
# of them holds the later ones up, and so delays the checkpoint.
_SHARED = 0.5
_RIDGE = 192  # rows. A multiply of fewer takes as long, since it must still read its weights.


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
        """The most 32-bit words that go up and come down. Rows or items follow the fields."""
        rows_in = 0 if self.input is None else bucket.rows(self.input) * self.input.width
        words_in = bucket.size + rows_in + bucket.item_words
        return words_in, bucket.rows(self.output) * self.output.width


@dataclass(frozen=True)
class Slicing:
    """How an offline pass is cut up, so that it can be suspended."""

    flops: float  # the most between two checkpoints
    checkpoint: Launch
    end: Launch


def flops_per_row(op: Op) -> float:
    """An op that is bound by memory takes about as long as half of a square multiply."""
    if op.out.rows is Rows.SEQUENCES:
        return 0
    if op.out.rows is Rows.PIXELS:  # which may be narrow, so the numbers that move are counted
        moved = sum(value.pixels * value.width for value in (op.out, *op.inputs)) / op.out.pixels
        return 2 * max(_RIDGE * moved, op.weight.size if isinstance(op, Linear | Conv) else 0)
    return 2 * op.weight.size if isinstance(op, Linear) else op.out.width**2


class Lowered:
    """A Program's weights and buffers on a device. Each bucket uses the start of each buffer."""

    def __init__(
        self, program: Program, layout: Layout, block: Block, like: Self | None = None
    ) -> None:
        """It shares the weights, the cache and the user's kernels of `like`."""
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
        self._contest: Contest = like._contest if like else Contest()
        self._steps = {
            op.out: step_of(
                op, layout, weights, self._matrices.get(op.out, []), self._caches.get(op.out)
            )
            for op, weights in zip(program.ops, self._weights, strict=True)
        }
        ops = {op.out: (op, each) for op, each in zip(program.ops, self._weights, strict=True)}
        self._chains = {
            values[0]: (values, chain_step([ops[value] for value in values], layout))
            for values in layout.chains
            if capabilities.of(arena.device).warp_groups
        }
        self._flops = {op.out: flops_per_row(op) for op in program.ops}

    @property
    def weights(self) -> Weights:
        dense = dict(zip(self._steps, self._weights, strict=True))
        return Weights(dense, self._matrices, self._caches)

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

        def best(o: Tunable) -> Candidate:
            """A user's kernel cannot read a Matrix, or fp8. Where one has won, nothing is fused."""
            if isinstance(o, chain.Operands):
                return chain.Apart() if any(isinstance(c, Own) for c in o.chosen) else choose(o)
            is_coded = isinstance(o, matmul.Operands | fp8_linear.Operands)
            return choose(o) if is_coded else self._contest.choose(choose, o)

        return self.built_in(span, bucket, source, sink, best, slicing)

    def built_in(
        self,
        span: Span,
        bucket: Bucket,
        source: Tensor,
        sink: Tensor,
        choose: Choose,
        slicing: Slicing | None = None,
    ) -> list[Launch]:
        """`launches`, with no contest between `choose` and users' kernels."""
        paged = self._layout.paged
        fields = bucket.fields(source if paged else self._staged)
        payload = source[bucket.size : span.words(bucket)[0]]
        p = Pass(self._layout, self._buffers, self._scratch, bucket, fields, payload, choose)
        launches = [slicing.checkpoint] if slicing else []
        if not paged:
            launches.append(transfer(self._staged, source[: bucket.size]))
        if span.input is not None:
            rows = payload.view(torch.float32)
            live = None  # a step comes with zeros for its other rows
            if not paged:
                rows, live = rows.view(-1, span.input.width), p.live(span.input)
            for form in self._layout.forms(span.input):
                launches.append(
                    transfer(self._buffers[form], rows, live, self._layout.factor(form))
                )
        in_slice = 0.0
        for step, flops in self._in_order(span, bucket, slicing):
            if slicing and flops and in_slice and in_slice + flops > _SHARED * slicing.flops:
                launches.append(slicing.checkpoint)
                in_slice = 0
            in_slice += flops
            launches += step(p)
        result, live = p.best(span.output), p.live(span.output)
        if isinstance(bucket, ItemBucket):
            result, live = result.view(bucket.sequences, -1), fields.counts[LIVE:]
        if isinstance(fields, StepFields) and span.output.rows is Rows.PICKS:
            launches += draw(sink, result, self._scratch, fields, live)
        else:
            launches.append(transfer(sink, result, live))
        return [*launches, slicing.end] if slicing else launches

    def _in_order(
        self, span: Span, bucket: Bucket, slicing: Slicing | None
    ) -> Iterator[tuple[Step, float]]:
        """Each step, with its flops. A chain is one, if it is within the span and fits a slice."""
        least = _RIDGE if self._layout.paged else 0
        left = {
            value: self._flops[value] * max(bucket.rows(value), least)
            for value in span.values[span.input is not None :]
        }
        while left:
            first = next(iter(left))
            values: tuple[Value, ...] = (first,)
            step = self._steps[first]
            if first in self._chains and bucket.tokens >= chains.LEAST_ROWS:
                chained, fused = self._chains[first]
                most = _SLACK * slicing.flops if slicing else math.inf
                if chained[-1] in left and sum(left[value] for value in chained) <= most:
                    values, step = chained, fused
            yield step, sum(left.pop(value) for value in values)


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
