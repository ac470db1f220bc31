"""Transfer: copy a batch into the arena, or its result out, as a kernel.

The other end is a port: pinned host memory, or its mirror on the GPU. A copy node of a graph has a
fixed size and a longer start. This moves only the live rows, and converts their type.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind

_BLOCK = 1024


def transfer(
    to: Tensor, source: Tensor, live_rows: Tensor | None = None, factor: float | None = None
) -> Launch:
    grid = (min(triton.cdiv(source.numel(), _BLOCK), 256),)
    return bind(_transfer, grid, to, source, live_rows, source.shape[-1], factor, BLOCK=_BLOCK)


@triton.jit
def _transfer(to, source, live_rows, width, factor, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    size = width
    if live_rows is not None:
        size *= tl.load(live_rows)
    for start in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        at, x = to + index, tl.load(source + index, index < size)
        tl.store(at, x if factor is None else x * factor, index < size)
