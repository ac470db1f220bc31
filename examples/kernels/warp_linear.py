"""A fused linear in Warp's tile API, for fp16. It runs on CPU tensors too.

pip install warp-lang
"""

from functools import cache
from math import ceil

import torch
import warp as wp

ACTIVATIONS = ("none", "relu", "gelu")
TILE, DEEP, THREADS = 64, 32, 128
Matrix, Vector = wp.array2d(dtype=wp.float16), wp.array(dtype=wp.float16)


@wp.func
def relu(y: float):
    return wp.where(y < 0.0, 0.0, y)


@wp.func
def gelu(y: float):
    return y * (0.5 + 0.5 * wp.erf(y * 0.70710678))


@wp.kernel(enable_backward=False)
def kernel(out: Matrix, x: Matrix, weight: Matrix, bias: Vector, activation: int):
    i, j = wp.tid()
    total = wp.tile_zeros((TILE, TILE), dtype=float)
    for k in range(0, x.shape[1], DEEP):
        a = wp.tile_load(x, (TILE, DEEP), offset=(i * TILE, k))  # zeros past the edges
        b = wp.tile_load(weight, (TILE, DEEP), offset=(j * TILE, k))
        wp.tile_matmul(a, wp.tile_transpose(b), total)
    shift = wp.tile_astype(wp.tile_load(bias, TILE, offset=j * TILE), dtype=float)
    y = total + wp.tile_broadcast(shift, (TILE, TILE))
    if activation == 1:
        y = wp.tile_map(relu, y)
    elif activation == 2:
        y = wp.tile_map(gelu, y)
    wp.tile_store(out, wp.tile_astype(y, dtype=wp.float16), offset=(i * TILE, j * TILE))


_stream = cache(wp.stream_from_torch)  # so that none is made or freed during a capture


def linear(out, x, weight, bias, activation):
    if x.dtype != torch.float16 or activation not in ACTIVATIONS:
        return NotImplemented
    wp.init()
    return wp.launch_tiled(
        kernel,
        dim=(ceil(len(x) / TILE), ceil(len(weight) / TILE)),
        inputs=[*map(wp.from_torch, (out, x, weight, bias)), ACTIVATIONS.index(activation)],
        block_dim=THREADS,
        device=str(x.device),
        stream=_stream(torch.cuda.current_stream()) if x.is_cuda else None,
    )
