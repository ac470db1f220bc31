"""A fused linear in cuTile, for 16 bits. cutile_cubin.py runs it where the compiler is absent.

pip install "cuda-tile[tileiras]"
"""

import cuda.tile as ct
import torch

ACTIVATIONS = ("none", "relu", "gelu")
TILE, DEEP = 128, 64


@ct.kernel
def kernel(out, x, weight, bias, activation: ct.Constant[int], tile: ct.Constant[int]):
    i, j, zeros = ct.bid(1), ct.bid(0), ct.PaddingMode.ZERO  # indices count tiles, not elements
    total = ct.zeros((tile, tile), ct.float32)
    for k in range(ct.cdiv(x.shape[1], DEEP)):
        a = ct.load(x, (i, k), (tile, DEEP), padding_mode=zeros)
        b = ct.load(weight, (j, k), (tile, DEEP), padding_mode=zeros)
        total = ct.mma(a, ct.transpose(b), total)
    y = total + ct.load(bias, (j,), (tile,), padding_mode=zeros).astype(ct.float32)
    if activation == 1:
        y = ct.where(y < 0, 0.0, y)
    elif activation == 2:  # cuTile has no erf, and the tanh form is as close as 16 bits round
        y = y / (1 + ct.exp(-y * (1.59576912 + 0.0713548163 * y * y)))
    ct.store(out, (i, j), y.astype(out.dtype))


def linear(out, x, weight, bias, activation):
    if not x.is_cuda or x.dtype == torch.float32 or activation not in ACTIVATIONS:
        return NotImplemented
    grid = ct.cdiv(len(weight), TILE), ct.cdiv(len(x), TILE)
    arguments = out, x, weight, bias, ACTIVATIONS.index(activation), TILE
    return ct.launch(torch.cuda.current_stream().cuda_stream, grid, kernel, arguments)
