"""The way in and out of a GPU lane. It has two ports, so that copies hide behind compute:

    port 0    stage | copy in | compute | copy out | collect | stage | copy in | compute
    port 1           stage | copy in |  . | compute | copy out | collect | stage | copy in

A port is a pair of pinned buffers, their mirrors on the GPU, and a stream for its copies. A tiny
batch can skip the copies, which take longer to start than to run: its graph is then *mapped*, and
reads and writes the pinned buffers across the bus.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from crosslane.backends.base import Worked
from crosslane.backends.cuda.item_buckets import ItemBucket, ItemStager
from crosslane.backends.cuda.lowering import Span
from crosslane.backends.cuda.memory import Block, aligned
from crosslane.backends.cuda.paging import StepBucket, StepStager
from crosslane.backends.cuda.staging import Bucket, stager
from crosslane.program import Batch, Floats, Rows, Step

PORTS = 2

Runner = Callable[[Batch, Floats | None], Worked]
# Runs a graph between copies of so many bytes in and out, and says when it was launched, started
# and ended.
Execute = Callable[[int, int], tuple[float, float, float]]


class Port:
    def __init__(self, span: Span, largest: Bucket, block: Block) -> None:
        self._span = span
        sizes = zip(span.words(largest), (torch.int32, torch.float32), strict=True)
        self._mirrors = [block.take(words, dtype) for words, dtype in sizes]
        self._pinned = [
            torch.zeros(len(mirror), dtype=mirror.dtype, device="cpu", pin_memory=mirror.is_cuda)
            for mirror in self._mirrors
        ]

    @staticmethod
    def device_bytes(span: Span, largest: Bucket) -> int:
        return sum(aligned(4 * words) for words in span.words(largest))

    def addresses(self) -> list[int]:
        """The pinned buffer and its mirror for the way in, and then for the way out."""
        return [
            t.data_ptr() for pair in zip(self._pinned, self._mirrors, strict=True) for t in pair
        ]

    @property
    def pinned(self) -> tuple[Tensor, Tensor]:
        source, sink = self._pinned
        return source, sink

    def ends(self, bucket: Bucket, mapped: bool) -> tuple[Tensor, Tensor]:
        """What a graph reads and writes. The first holds an empty batch, to try launches on."""
        source, sink = self._pinned if mapped else self._mirrors
        source[: bucket.size].zero_()
        return source, sink

    def runner(self, bucket: Bucket, mapped: bool, execute: Execute) -> Runner:
        if isinstance(bucket, StepBucket):
            assert not mapped  # its kernels read the page table where it lies
            return self._step_runner(bucket, execute)
        if isinstance(bucket, ItemBucket):
            return self._item_runner(bucket, mapped, execute)
        words_in, words_out = (buffer.numpy() for buffer in self._pinned)
        stage, size = stager(bucket, words_in).stage, bucket.size
        rows_in = words_in[size:].view(np.float32)
        width, by_token = self._span.output.width, self._span.output.rows is Rows.TOKENS
        rows_out = words_out.reshape(-1, width)
        takes_rows = self._span.input is not None

        def run(batch: Batch, rows: Floats | None) -> Worked:
            stage(batch.tokens, batch.offsets, batch.pool_from)
            words = size
            if takes_rows and rows is not None:
                rows_in[: rows.size] = rows.reshape(-1)
                words += rows.size
            count = batch.token_count if by_token else batch.sequence_count
            times = execute(0, 0) if mapped else execute(4 * words, 4 * count * width)
            return rows_out[:count].copy(), *times

        return run

    def _item_runner(self, bucket: ItemBucket, mapped: bool, execute: Execute) -> Runner:
        words_in, words_out = (buffer.numpy() for buffer in self._pinned)
        stage, output = ItemStager(bucket, words_in).stage, self._span.output
        rows_out, each = (
            words_out.reshape(-1, output.width),
            bucket.rows(output) // bucket.sequences,
        )

        def run(batch: Batch, _: Floats | None) -> Worked:
            size, result = stage(batch), rows_out[: batch.sequence_count * each]
            times = execute(0, 0) if mapped else execute(size, result.nbytes)
            return result.copy(), *times

        return run

    def _step_runner(self, bucket: StepBucket, execute: Execute) -> Runner:
        words_in, words_out = (buffer.numpy() for buffer in self._pinned)
        staging, with_rows = StepStager(bucket, words_in), self._span.words(bucket)[0]
        rows_in = words_in[bucket.size : with_rows].view(np.float32)
        width, kind = self._span.output.width, self._span.output.rows
        rows_out, tokens_out = words_out.reshape(-1, width), words_out.view(np.int32)
        takes_rows = self._span.input is not None

        def run(step: Batch, rows: Floats | None) -> Worked:
            assert isinstance(step, Step)
            words = staging.stage(step)
            if takes_rows and rows is not None:
                rows_in[: rows.size], rows_in[rows.size :] = rows.reshape(-1), 0
                words = with_rows
            count, drawn = step.token_count if kind is Rows.TOKENS else step.sequence_count, 0
            if kind is Rows.PICKS:
                count = staging.stage_draws(step.draws or [None] * len(step.picks), width)
                drawn = len(step.picks) - count
            end = count * width + drawn
            times = execute(4 * words, 4 * max(1, end))  # never a copy of nothing
            if drawn:
                step.drawn = tokens_out[end - drawn : end].tolist()
            return rows_out[:count].copy(), *times

        return run
