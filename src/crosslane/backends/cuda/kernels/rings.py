"""Rings of tiles in shared memory, which Hopper's bulk copies fill while the Tensor Cores work.

They are for kernels in Gluon, the dialect of Triton that leaves shared memory, barriers and the
roles of warps to the author. Its interpreter cannot run them. A *group* is four warps, which
multiply together. A ring is (slots, filled, emptied), with two barriers for each slot. Its users
count the tiles that have passed through it, which gives them the slot and the barriers' phase.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton has renamed these since 3.6.
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
meet = getattr(gl, "barrier", None) or gl.thread_barrier

SWIZZLE = 128  # bytes. A step of a multiply is this deep, whatever the type.


def tiles_of(matrix: Tensor, rows: int, columns: int | None = None) -> TensorDescriptor:
    size = matrix.element_size()
    columns = columns or SWIZZLE // size
    layout = gl.NVMMASharedLayout(min(SWIZZLE, columns * size), 8 * size, rank=2)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


@gluon.constexpr_function
def sums_layout(warps, columns, dtype):
    """How the Tensor Cores leave a product in registers."""
    instruction = [16, columns, 256 // dtype.primitive_bitwidth]
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], instruction)


@gluon.constexpr_function
def rows_layout(warps):
    """Half a warp has 128 columns of a row, so that its stores to memory are whole lines."""
    return gl.BlockedLayout([1, 8], [2, 16], [warps, 1], [1, 0])


@gluon.jit
def buffers(matrix, COUNT: gl.constexpr):
    shape: gl.constexpr = matrix.block_type.shape
    return gl.allocate_shared_memory(matrix.dtype, [COUNT, shape[0], shape[1]], matrix.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def ring_of(matrices, SLOTS: gl.constexpr, READERS: gl.constexpr):
    """A slot has a tile of each matrix."""
    slots = [buffers(matrix, SLOTS) for matrix in matrices]
    return slots, barriers(SLOTS, 1), barriers(SLOTS, READERS)


@gluon.jit
def put(ring, count, matrices, rows, column):
    slots, filled, emptied = ring
    slot = count % filled.shape[0]
    mbarrier.wait(emptied.index(slot), count // filled.shape[0] & 1 ^ 1)
    mbarrier.expect(filled.index(slot), _bytes_of(matrices.type))
    for i in gl.static_range(len(matrices)):
        copy_in(matrices[i], [rows[i], column], filled.index(slot), slots[i].index(slot))


@gluon.jit
def take(ring, count):
    slots, filled, _ = ring
    slot = count % filled.shape[0]
    mbarrier.wait(filled.index(slot), count // filled.shape[0] & 1)
    return [each.index(slot) for each in slots]


@gluon.jit
def release(ring, count):
    _, _, emptied = ring
    mbarrier.arrive(emptied.index(count % emptied.shape[0]))


@gluon.constexpr_function
def _bytes_of(matrices):
    return sum(matrix.block_type.nbytes for matrix in matrices.types)


@gluon.jit
def factor_of(pointer):
    return 1.0 if pointer is None else gl.load(pointer)
