"""Kernels as a user might write them in PyTorch: right ones, and each way to be wrong."""

import torch
from torch.nn import functional

ACTIVATIONS = {"none": lambda y: y, "relu": torch.relu, "gelu": functional.gelu}


def linear(out, x, weight, bias, activation, residual=None):
    if activation not in ACTIVATIONS:
        return NotImplemented
    y = ACTIVATIONS[activation](functional.linear(x.float(), weight.float(), bias.float()))
    return out.copy_(y if residual is None else y + residual)


def plain(out, x, weight, bias, activation):
    return linear(out, x, weight, bias, activation)


def conv(out, x, weight, bias, activation, *, residual, stride, padding, dilation, groups):
    if activation not in ACTIVATIONS:
        return NotImplemented
    top, left, bottom, right = padding
    x, weight = (t.float().permute(0, 3, 1, 2) for t in (x, weight))
    x = functional.pad(x, (left, right, top, bottom))
    y = functional.conv2d(x, weight, bias.float(), stride, 0, dilation, groups).permute(0, 2, 3, 1)
    return out.copy_(ACTIVATIONS[activation](y if residual is None else y + residual))


def beside(tensor, offset):
    """The number at this offset from the tensor's first."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def spoiled(spoil):
    """`plain`, followed by `spoil(out, x, weight)`."""

    def kernel(out, x, weight, bias, activation):
        if plain(out, x, weight, bias, activation) is NotImplemented:
            return NotImplemented
        return spoil(out, x, weight)

    return kernel
