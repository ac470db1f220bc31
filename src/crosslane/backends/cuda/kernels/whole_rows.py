"""The fused kernels of chain.py, for Hopper. A program has 128 whole rows, which it can normalize.

Each of two groups keeps the sums of 64 rows, in blocks of 128 columns. Three blocks take 192 of a
thread's 255 registers, which is what limits the width. The residual waits in shared memory. The
sums are added to it there, in 16 bits, and read back a strip at a time, to be normalized.

An MLP's residual is its `x`, and it takes its hidden columns 64 at a time:

    hidden = activate(x @ up[64 rows].T)    in registers
    sums  += hidden @ down[:, 64 columns].T

That leaves no registers for a warp that only fetches. So the second group refills the rings, while
its own multiplies run. It thereby falls behind the first, whose multiplies hide its activation.
"""

# Gluon builds a tuple of registers by adding to an empty one.
# mypy: disable-error-code="assignment"

from typing import TYPE_CHECKING, Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from crosslane.backends.cuda.kernels import rings
from crosslane.backends.cuda.kernels.activation import activate
from crosslane.backends.cuda.kernels.gluon import HIDDEN_STEP
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, multiprocessors

if TYPE_CHECKING:
    from crosslane.backends.cuda.kernels.chain import Operands

_SLOTS = gl.constexpr(4)  # in each of an MLP's rings
_STRIP = gl.constexpr(16)  # rows


def linear_and_norm(o: "Operands") -> Launch:
    (rows, width), last = o.out.shape, o.linears[-1]
    programs = min(triton.cdiv(rows, 128), multiprocessors(o.out.device))
    return bind(
        _linear_and_norm, (programs,), *_of_norm(o), rings.tiles_of(o.residual, 64, 128),
        rings.tiles_of(last.x, 128), rings.tiles_of(last.weight, 128), last.x.shape[1],
        BLOCKS=width // 128, num_warps=4,
    )  # fmt: skip


def mlp_and_norm(o: "Operands") -> Launch:
    (rows, width), (up, down) = o.out.shape, o.linears
    return bind(
        _mlp_and_norm, (triton.cdiv(rows, 128),), *_of_norm(o), rings.tiles_of(up.x, 64, 128),
        rings.tiles_of(up.weight, HIDDEN_STEP, 128), up.bias,
        rings.tiles_of(down.weight, 128, HIDDEN_STEP), ACTIVATION=up.activation.name,
        STEPS=len(up.weight) // HIDDEN_STEP, BLOCKS=width // 128, num_warps=4,
    )  # fmt: skip


def _of_norm(o: "Operands") -> tuple[Any, ...]:
    last = o.linears[-1]
    return o.out, o.narrow, o.factor, last.before, last.bias, o.gain, o.shift, o.epsilon, len(o.out)


@gluon.jit
def _linear_and_norm(
    out, narrow, factor, before, bias, gain, shift, epsilon, rows, residual, x, weight, depth,
    BLOCKS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    norm = out, narrow, factor, before, bias, gain, shift, epsilon, rows
    xs, weights = rings.ring_of((x,), 3, 2), rings.ring_of((weight,), 5, 2)
    first, second = _stage_of(residual, BLOCKS), _stage_of(residual, BLOCKS)
    steps = gl.cdiv(depth, x.block_type.shape[1])
    hopper.fence_async_shared()
    await_inputs(EARLY)
    gl.warp_specialize(
        [
            (_multiply, (norm, residual, first, xs, weights, rows, steps, gl.constexpr(0))),
            (_multiply, (norm, residual, second, xs, weights, rows, steps, gl.constexpr(64))),
            (_fetch, (x, weight, xs, weights, rows, steps, BLOCKS)),
        ],
        [4, 1], [240, 24],
    )  # fmt: skip


@gluon.jit
def _fetch(x, weight, xs, weights, rows, steps, BLOCKS: gl.constexpr):
    count = 0
    for row in range(gl.program_id(0) * 128, rows, gl.num_programs(0) * 128):
        for k in range(steps):
            column = k * x.block_type.shape[1]
            rings.put(xs, count, (x,), (row,), column)
            for b in gl.static_range(BLOCKS):
                rings.put(weights, count * BLOCKS + b, (weight,), (b * 128,), column)
            count += 1


@gluon.jit
def _multiply(norm, residual, stage, xs, weights, rows, steps, TOP: gl.constexpr):
    staged, arrived = stage
    BLOCKS: gl.constexpr = staged.shape[0]
    for done in range(gl.cdiv(gl.cdiv(rows, 128) - gl.program_id(0), gl.num_programs(0))):
        top = (gl.program_id(0) + done * gl.num_programs(0)) * 128 + TOP
        _fill(stage, residual, top)
        sums = _zeros(BLOCKS, xs[0][0].dtype)
        for count in range(done * steps, (done + 1) * steps):
            a, pending = rings.take(xs, count)[0].slice(TOP, 64), ()
            for b in gl.static_range(BLOCKS):
                block = rings.take(weights, count * BLOCKS + b)[0].permute((1, 0))
                pending += (hopper.warpgroup_mma(a, block, sums[b], is_async=True),)
            sums = ()
            for b in gl.static_range(BLOCKS):
                sums += (hopper.warpgroup_mma_wait(BLOCKS - 1 - b, deps=(pending[b],)),)
                rings.release(weights, count * BLOCKS + b)
            rings.release(xs, count)
        mbarrier.wait(arrived, done & 1)
        _normalize(norm, sums, staged, top)
        hopper.fence_async_shared()
        rings.meet()


@gluon.jit
def _mlp_and_norm(
    out, narrow, factor, before, bias, gain, shift, epsilon, rows, x, up, up_bias, down,
    ACTIVATION: gl.constexpr, STEPS: gl.constexpr, BLOCKS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    norm = out, narrow, factor, before, bias, gain, shift, epsilon, rows
    ups, downs = rings.ring_of((up,), _SLOTS, 1), rings.ring_of((down,), _SLOTS, 1)
    first, second = _stage_of(x, BLOCKS), _stage_of(x, BLOCKS)
    hopper.fence_async_shared()
    await_inputs(EARLY)
    for count in gl.static_range(_SLOTS):
        _refill(ups, up, count, STEPS, BLOCKS, False)
    for count in gl.static_range(_SLOTS):
        _refill(downs, down, count, STEPS, BLOCKS, True)
    gl.warp_specialize(
        [
            (_mlp, (norm, x, first, up, ups, up_bias, down, downs, ACTIVATION, STEPS,
                    gl.constexpr(0))),
            (_mlp, (norm, x, second, up, ups, up_bias, down, downs, ACTIVATION, STEPS,
                    gl.constexpr(1))),
        ],
        [4], [256],
    )  # fmt: skip


@gluon.jit
def _mlp(
    norm, x, stage, up, ups, up_bias, down, downs,
    ACTIVATION: gl.constexpr, STEPS: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    xs, arrived = stage
    BLOCKS: gl.constexpr = xs.shape[0]
    STEP: gl.constexpr = up.block_type.shape[0]
    HIDDEN: gl.constexpr = rings.sums_layout(4, STEP, x.dtype)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, rings.sums_layout(4, 128, x.dtype), 2)
    top = gl.program_id(0) * 128 + GROUP * 64
    _fill(stage, x, top)
    biases = up_bias + gl.arange(0, STEP, gl.SliceLayout(0, HIDDEN))
    sums, start = _zeros(BLOCKS, x.dtype), gl.load(biases)
    mbarrier.wait(arrived, 0)
    for k in range(STEPS):
        # Starting from the bias frees its registers for the multiply.
        hidden = gl.broadcast(start[None, :], gl.zeros([64, STEP], x.dtype, HIDDEN))[0]
        hidden = hidden.to(gl.float32)
        for b in gl.static_range(BLOCKS):
            block = rings.take(ups, k * BLOCKS + b)[0].permute((1, 0))
            hidden = hopper.warpgroup_mma(xs.index(b), block, hidden, is_async=True)
        if GROUP == 1 and k > 0:
            rings.meet()
            for b in gl.static_range(BLOCKS):
                _refill(downs, down, (k - 1) * BLOCKS + b + _SLOTS, STEPS, BLOCKS, True)
        y = hopper.warpgroup_mma_wait(0, deps=(hidden,))
        if GROUP == 0:
            for b in gl.static_range(BLOCKS):
                rings.release(ups, k * BLOCKS + b)

        a, pending = gl.convert_layout(activate(y, ACTIVATION, False).to(x.dtype), OPERAND), ()
        for b in gl.static_range(BLOCKS):
            block = rings.take(downs, k * BLOCKS + b)[0].permute((1, 0))
            pending += (hopper.warpgroup_mma(a, block, sums[b], is_async=True),)
        start, sums = gl.load(biases + gl.minimum(k + 1, STEPS - 1) * STEP), ()
        if GROUP == 1:
            rings.meet()
            for b in gl.static_range(BLOCKS):
                _refill(ups, up, k * BLOCKS + b + _SLOTS, STEPS, BLOCKS, False)
        for b in gl.static_range(BLOCKS):
            sums += (hopper.warpgroup_mma_wait(BLOCKS - 1 - b, deps=(pending[b],)),)
            if GROUP == 0:
                rings.release(downs, k * BLOCKS + b)
    _normalize(norm, sums, xs, top)


@gluon.jit
def _refill(ring, weight, count, STEPS: gl.constexpr, BLOCKS: gl.constexpr, DOWN: gl.constexpr):
    """The caller has done with the slot, so it waits only for the other group."""
    if count < STEPS * BLOCKS:
        k, block = count // BLOCKS, count % BLOCKS * 128
        if DOWN:
            rings.put(ring, count, (weight,), (block,), k * weight.block_type.shape[1])
        else:
            rings.put(ring, count, (weight,), (k * weight.block_type.shape[0],), block)


@gluon.jit
def _stage_of(matrix, BLOCKS: gl.constexpr):
    return rings.buffers(matrix, BLOCKS), rings.barriers(1, 1).index(0)


@gluon.jit
def _fill(stage, matrix, top):
    tiles, arrived = stage
    BLOCKS: gl.constexpr = tiles.shape[0]
    mbarrier.expect(arrived, BLOCKS * matrix.block_type.nbytes)
    for b in gl.static_range(BLOCKS):
        rings.copy_in(matrix, [top, b * 128], arrived, tiles.index(b))


@gluon.jit
def _zeros(BLOCKS: gl.constexpr, dtype: gl.constexpr):
    sums = ()
    for _ in gl.static_range(BLOCKS):
        sums += (gl.zeros([64, 128], gl.float32, rings.sums_layout(4, 128, dtype)),)
    return sums


@gluon.jit
def _normalize(norm, sums, staged, top):
    out, narrow, factor, before, bias, gain, shift, epsilon, rows = norm
    BLOCKS: gl.constexpr = len(sums)
    WIDTH: gl.constexpr = 128 * BLOCKS
    LINES: gl.constexpr = rings.rows_layout(4)
    for b in gl.static_range(BLOCKS):
        tile = staged.index(b)
        added = tile.load(sums[b].type.layout).to(gl.float32)
        tile.store((sums[b] * rings.factor_of(before) + added).to(tile.dtype))

    column = gl.arange(0, 128, gl.SliceLayout(0, LINES))[None, :]
    biases, gains, shifts = (), (), ()
    for b in gl.static_range(BLOCKS):
        biases += (gl.load(bias + b * 128 + column).to(gl.float32),)
        gains += (gl.load(gain + b * 128 + column),)
        shifts += (gl.load(shift + b * 128 + column),)
    for first in gl.static_range(0, 64, _STRIP):
        ys, total = (), 0.0
        for b in gl.static_range(BLOCKS):
            ys += (staged.index(b).slice(first, _STRIP).load(LINES).to(gl.float32) + biases[b],)
            total += ys[b]
        mean, squares = gl.sum(total, 1)[:, None] * (1 / WIDTH), 0.0
        for b in gl.static_range(BLOCKS):
            squares += (ys[b] - mean) * (ys[b] - mean)
        scale = gl.rsqrt(gl.sum(squares, 1) * (1 / WIDTH) + epsilon)[:, None]
        row = top + first + gl.arange(0, _STRIP, gl.SliceLayout(1, LINES))[:, None]
        for b in gl.static_range(BLOCKS):
            y, index = (ys[b] - mean) * scale * gains[b] + shifts[b], row * WIDTH + b * 128 + column
            gl.store(out + index, y.to(out.dtype.element_ty), row < rows)
            if narrow is not None:
                gl.store(narrow + index, (y * factor).to(narrow.dtype.element_ty), row < rows)
