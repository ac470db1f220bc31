"""Quantizing on load: a rewrite of a Program, done as a back end reads each matrix."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from crosslane.errors import CheckpointError
from crosslane.program import Format, Linear, Lookup, Op, Program, Rows, Slab, Stored

_AT_ONCE = 2**17  # weights. The quantizer makes several copies, which then stay in the L2 cache.


def quantized(program: Program, format_: Format | None, name: str) -> Program:
    """Heads on whole sequences stay in fp32. `name` is the model's, for messages."""
    if format_ is None:
        return program

    @cache  # tied tables stay tied
    def slab_in(target: Format, slab: Slab) -> Slab:
        if slab.format is not Format.F32 or slab.width % target.block_weights:
            return slab
        return Slab(target, slab.rows, slab.width, partial(_blocks, name, slab, target))

    def matrix_in(target: Format, matrix: Stored) -> Stored:
        return Stored(tuple(slab_in(target, slab) for slab in matrix.slabs))

    # The vocabulary's tables keep 8 bits: their errors go straight into the logits.
    def rewritten(op: Op) -> Op:
        if isinstance(op, Lookup):
            return replace(op, words=matrix_in(Format.Q8_0, op.words))
        if not isinstance(op, Linear) or op.out.rows is Rows.SEQUENCES:
            return op
        matrix = op.weight if isinstance(op.weight, Stored) else Stored.of(op.weight)
        matrix = matrix_in(Format.Q8_0 if op.out.rows is Rows.PICKS else format_, matrix)
        return replace(op, weight=matrix) if matrix.is_quantized else op

    return replace(program, ops=tuple(map(rewritten, program.ops)))


def _blocks(name: str, slab: Slab, format_: Format, start: int, stop: int) -> NDArray[np.uint8]:
    import gguf

    kind, step = gguf.GGMLQuantizationType[format_.name], _AT_ONCE // slab.width + 1
    blocks = np.empty((stop - start, format_.bytes_of(slab.width)), np.uint8)
    with np.errstate(all="ignore"):
        for at in range(start, stop, step):
            rows = slab.read(at, min(at + step, stop))
            blocks[at - start :][:step] = gguf.quantize(rows, kind)
    # A block starts with its scale in fp16, which a weight that cannot be coded makes non-finite.
    if not np.isfinite(blocks.view(np.float16)[:, :: format_.block_bytes // 2]).all():
        raise CheckpointError(
            f"{name} has a weight that is NaN, infinite or too large for {format_.name.lower()}; "
            "check its weights, or load it without quantize"
        )
    return blocks
