"""A fused linear in Triton. With TRITON_INTERPRET=1 it runs on CPU tensors, though not in bf16."""

import triton
import triton.language as tl

TILE, DEEP = 128, 32


@triton.jit
def kernel(
    out, x, weight, bias, rows, columns, depth,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr, DEEP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, DEEP):
        k = start + tl.arange(0, DEEP)
        across, down = k[None, :], k[:, None]
        a = tl.load(x + row * depth + across, (row < rows) & (across < depth), 0.0)
        b = tl.load(weight + column * depth + down, (column < columns) & (down < depth), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    y = total + tl.load(bias + column, column < columns)
    if ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.70710678)
    tl.store(out + row * columns + column, y, (row < rows) & (column < columns))


def linear(out, x, weight, bias, activation):
    if activation not in ("none", "relu", "gelu"):
        return NotImplemented
    (rows, depth), columns = x.shape, len(weight)
    grid = triton.cdiv(columns, TILE), triton.cdiv(rows, TILE)
    return kernel[grid](out, x, weight, bias, rows, columns, depth, activation, TILE, DEEP)
