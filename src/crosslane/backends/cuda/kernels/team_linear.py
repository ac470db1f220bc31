"""Linear on Hopper, for large batches: each SM has one program, whose warps have separate jobs.

One warp fetches tiles into a ring, and two groups multiply. A tile's bias, activation and stores
would leave the Tensor Cores idle for up to a third of the time, so they go beside the next tile:

  Turns     Each group has its own 128 x 128 tiles, and finishes one while the other multiplies.
  Handover  The groups share a tile of twice that size, which reads a quarter less from L2. They
            leave its sums in shared memory, in 16 bits, for further warps to finish.

Columns vary fastest, as in linear.py. There is no residual, and `out` is not fp32.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from crosslane.backends.cuda.kernels import rings
from crosslane.backends.cuda.kernels.activation import activate
from crosslane.backends.cuda.kernels.launch import Launch, await_inputs, bind, multiprocessors
from crosslane.backends.cuda.kernels.operands import Candidate
from crosslane.program import Activation

if TYPE_CHECKING:
    from crosslane.backends.cuda.kernels.linear import Operands

_SHORT_ROW = 768  # bytes of `x`. Up to there, finishing a tile takes too long for Handover to win.


@dataclass(frozen=True)
class Turns:
    def bind(self, o: "Operands") -> Launch:
        slots = 6 if o.out.element_size() == 1 else 5  # beside two tiles of `out`
        return _bind(_turns, o, rings.tiles_of(o.out, 128, 128), 128, 128, slots)


@dataclass(frozen=True)
class Handover:
    def bind(self, o: "Operands") -> Launch:
        """Wide tiles multiply faster, but leave registers for only two warps to finish them."""
        is_light = o.activation is Activation.NONE and len(o.weight) % 256 == 0
        rows, columns = (128, 256) if is_light else (256, 128)
        return _bind(_handover, o, o.out, rows, columns, 3)


def teams(o: "Operands") -> list[Candidate]:
    return [Turns(), Handover()] if o.x[0].nbytes > _SHORT_ROW else [Turns()]


def _bind(kernel: Any, o: "Operands", out: Any, rows: int, columns: int, slots: int) -> Launch:
    tiles = triton.cdiv(len(o.x), rows) * triton.cdiv(len(o.weight), columns)
    after = o.after if o.out.element_size() == 1 else None  # it is 1 otherwise
    return bind(
        kernel, (min(tiles, multiprocessors(o.x.device)),), out,
        rings.tiles_of(o.x, rows), rings.tiles_of(o.weight, columns), o.bias, o.before, after,
        len(o.x), *o.weight.shape, ACTIVATION=o.activation.name, SLOTS=slots, num_warps=4,
    )  # fmt: skip


@gluon.jit
def _turns(
    out, x, weight, bias, before, after, rows, columns, depth,
    ACTIVATION: gl.constexpr, SLOTS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    ring, walk = rings.ring_of((x, weight), SLOTS, 1), _walk(x, weight, rows, columns, depth)
    staged, turns = rings.buffers(out, 2), rings.barriers(2, 1)
    hopper.fence_async_shared()
    await_inputs(EARLY)
    gl.warp_specialize(
        [
            (_take_turns, (out, bias, before, after, columns, ring, walk, staged, turns,
                           ACTIVATION, gl.constexpr(0))),
            (_take_turns, (out, bias, before, after, columns, ring, walk, staged, turns,
                           ACTIVATION, gl.constexpr(1))),
            (_fetch, (x, weight, ring, walk)),
        ],
        [4, 1], [232, 40],
    )  # fmt: skip


@gluon.jit
def _take_turns(
    out, bias, before, after, columns, ring, walk, staged, turns,
    ACTIVATION: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    SUMS: gl.constexpr = rings.sums_layout(4, 128, ring[0][0].dtype)
    tiles, across, steps = walk
    programs, mine = gl.num_programs(0), staged.index(GROUP)
    for turn in range(GROUP, gl.cdiv(tiles - gl.program_id(0), programs), 2):
        tile, start = gl.program_id(0) + turn * programs, turn * steps
        row, first = tile // across * 128, tile % across * 128
        column = first + gl.arange(0, 128, gl.SliceLayout(0, SUMS))
        shift = gl.load(bias + column, column < columns)
        total = hopper.warpgroup_mma_init(gl.zeros([128, 128], gl.float32, SUMS))
        mbarrier.wait(turns.index(GROUP), turn // 2 & 1 ^ (1 - GROUP))
        for count in range(start, start + steps):
            a, b = rings.take(ring, count)
            total = hopper.warpgroup_mma(a, b.permute((1, 0)), total, is_async=True)
            hopper.warpgroup_mma_wait(1, deps=(total,))
            if count > start:
                rings.release(ring, count - 1)
        mbarrier.arrive(turns.index(1 - GROUP))
        y = hopper.warpgroup_mma_wait(0, deps=(total,))
        rings.release(ring, start + steps - 1)

        y = y * rings.factor_of(before) + shift[None, :].to(gl.float32)
        y = activate(y, ACTIVATION, False) * rings.factor_of(after)
        tma.store_wait(0)
        rings.meet()
        mine.store(y.to(out.dtype))
        hopper.fence_async_shared()
        rings.meet()
        rings.copy_out(out, [row, first], mine)
    tma.store_wait(0)


@gluon.jit
def _handover(
    out, x, weight, bias, before, after, rows, columns, depth,
    ACTIVATION: gl.constexpr, SLOTS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = x.block_type.shape[0] // 2  # of each group
    COLUMNS: gl.constexpr = weight.block_type.shape[0]
    STAGED: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    ring, walk = rings.ring_of((x, weight), SLOTS, 2), _walk(x, weight, rows, columns, depth)
    staged = gl.allocate_shared_memory(bias.dtype.element_ty, [2, ROWS, COLUMNS], STAGED)
    tray = staged, rings.barriers(1, 2).index(0), rings.barriers(1, 1).index(0)
    hopper.fence_async_shared()
    await_inputs(EARLY)
    # An instruction of 256 columns needs more registers than each of 16 warps can start with.
    if COLUMNS == 256:
        gl.warp_specialize(
            [
                (_multiply, (before, ring, walk, tray, gl.constexpr(0))),
                (_multiply, (before, ring, walk, tray, gl.constexpr(1))),
                (_finish, (out, bias, after, rows, columns, walk, tray, ACTIVATION)),
                (_fetch, (x, weight, ring, walk)),
            ],
            [4, 2, 1], [184, 136, 136],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_finish, (out, bias, after, rows, columns, walk, tray, ACTIVATION)),
                (_multiply, (before, ring, walk, tray, gl.constexpr(0))),
                (_multiply, (before, ring, walk, tray, gl.constexpr(1))),
                (_fetch, (x, weight, ring, walk)),
            ],
            [4, 4, 1], [184, 184, 24],
        )  # fmt: skip


@gluon.jit
def _multiply(before, ring, walk, tray, GROUP: gl.constexpr):
    staged, filled, emptied = tray
    ROWS: gl.constexpr = staged.shape[1]
    COLUMNS: gl.constexpr = staged.shape[2]
    SUMS: gl.constexpr = rings.sums_layout(4, COLUMNS, ring[0][0].dtype)
    tiles, _, steps = walk
    for done in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        total = gl.zeros([ROWS, COLUMNS], gl.float32, SUMS)
        for count in range(done * steps, (done + 1) * steps):
            a, b = rings.take(ring, count)
            total = hopper.warpgroup_mma(a.slice(GROUP * ROWS, ROWS), b.permute((1, 0)), total)
            rings.release(ring, count)
        mbarrier.wait(emptied, done & 1 ^ 1)
        staged.index(GROUP).store((total * rings.factor_of(before)).to(staged.dtype))
        mbarrier.arrive(filled)


@gluon.jit
def _finish(out, bias, after, rows, columns, walk, tray, ACTIVATION: gl.constexpr):
    staged, filled, emptied = tray
    ROWS: gl.constexpr = staged.shape[1]
    COLUMNS: gl.constexpr = staged.shape[2]
    STRIP: gl.constexpr = 1024 * gl.num_warps() // COLUMNS
    LINES: gl.constexpr = rings.rows_layout(gl.num_warps())
    tiles, across, _ = walk
    factor, phase = rings.factor_of(after), 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first = tile // across * 2 * ROWS
        column = tile % across * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LINES))[None, :]
        shift = gl.load(bias + column, column < columns).to(gl.float32)
        corner = out + first.to(gl.int64) * columns
        mbarrier.wait(filled, phase)
        for top in gl.static_range(0, 2 * ROWS, STRIP):
            y = staged.index(top // ROWS).slice(top % ROWS, STRIP).load(LINES).to(gl.float32)
            y = (activate(y + shift, ACTIVATION, False) * factor).to(out.dtype.element_ty)
            row = top + gl.arange(0, STRIP, gl.SliceLayout(1, LINES))[:, None]
            gl.store(corner + row * columns + column, y, (row < rows - first) & (column < columns))
        mbarrier.arrive(emptied)
        phase ^= 1


@gluon.jit
def _walk(x, weight, rows, columns, depth):
    """How many tiles `out` has, in all and across, and how many steps each takes."""
    across = gl.cdiv(columns, weight.block_type.shape[0])
    tiles = across * gl.cdiv(rows, x.block_type.shape[0])
    return tiles, across, gl.cdiv(depth, x.block_type.shape[1])


@gluon.jit
def _fetch(x, weight, ring, walk):
    tiles, across, steps = walk
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        rows = tile // across * x.block_type.shape[0], tile % across * weight.block_type.shape[0]
        for k in range(steps):
            rings.put(ring, count, (x, weight), rows, k * x.block_type.shape[1])
            count += 1
