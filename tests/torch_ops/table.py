"""Seeded cases for each op, and what PyTorch's own ops make of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import crosslane.torch as ours

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "hard_swish": functional.hardswish,
    "mish": functional.mish,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "tanh": torch.tanh,
}
# Of the largest result. For 16 bits, it is a few roundings.
TOLERANCES = {torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def _linear(x, weight, bias=None, activation=None, residual=0):
    return ACTIVATIONS[activation](functional.linear(x, weight, bias)) + residual


def _conv2d(*args, activation=None, residual=0, **options):
    return ACTIVATIONS[activation](functional.conv2d(*args, **options) + residual)


def _attention(qkv, offsets, heads, kv_heads=None, scale=None, causal=False, window=None):
    sizes = [heads, kv_heads or heads, kv_heads or heads]
    results = []
    for begin, end in pairwise(offsets.tolist()):
        q, k, v = qkv[begin:end].unflatten(1, (sum(sizes), -1)).transpose(0, 1).split(sizes)
        behind = torch.arange(end - begin)[:, None] - torch.arange(end - begin)
        seen = (behind.abs() <= (end if window is None else window)) & (
            (behind >= 0) | (not causal)
        )
        y = functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        results.append(y.transpose(0, 1).flatten(1))
    return torch.cat(results)


def _scale_add(x, scale, residual=0, shift=0, activation=None):
    return ACTIVATIONS[activation](x * scale + shift + residual)


THEIRS = SimpleNamespace(
    linear=_linear,
    conv2d=_conv2d,
    attention=_attention,
    layer_norm=lambda x, *rest, residual=0: functional.layer_norm(x + residual, *rest),
    rms_norm=lambda x, *rest, residual=0: functional.rms_norm(x + residual, *rest),
    sum=torch.sum,
    scale_add=_scale_add,
    mish=functional.mish,
)


class Draws:
    """The same numbers each time, rounded to `rounding`, and then held as `dtype`."""

    def __init__(self, rounding=torch.float32, device="cpu", dtype=None):
        self._random = torch.Generator().manual_seed(0)
        self._rounding, self._device, self._dtype = rounding, device, dtype or rounding

    def __call__(self, *shape, size=1.0):
        numbers = torch.randn(shape, generator=self._random) * size
        return numbers.to(self._rounding).to(self._device, self._dtype)

    def fp32(self, *shape):
        return self(*shape).to(torch.promote_types(self._dtype, torch.float32))

    def offsets(self, *ends, dtype=torch.int32):
        return torch.tensor(ends, dtype=dtype, device=self._device)


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable  # of the ops, and of Draws

    def check(self, dtype, device="cpu"):
        got = self.run(ours, Draws(dtype, device))
        want = self.run(THEIRS, Draws(dtype, dtype=torch.float64))
        assert got.dtype == dtype
        bound = TOLERANCES[dtype] * float(want.abs().max()) if want.numel() else 0
        torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=bound)


def _last(x):
    return x.contiguous(memory_format=torch.channels_last)


_CASES = {
    "linear": lambda o, r: o.linear(r(2, 17, 64), r(96, 64, size=0.2), r(96), activation="gelu"),
    "linear-odd": lambda o, r: o.linear(r(5, 37), r(45, 37), r.fp32(45), residual=r(5, 45)),
    "linear-tall": lambda o, r: o.linear(r(300, 9), r(33, 9), activation="relu", residual=r(33)),
    "linear-strided": lambda o, r: o.linear(r(7, 99)[1:, 3:35], r(32, 40).T, r(80)[::2]),
    "linear-vectors": lambda o, r: o.linear(r(19), r(19)),
    "linear-no-rows": lambda o, r: o.linear(r(0, 8), r(4, 8)),
    "linear-no-depth": lambda o, r: o.linear(r(3, 0), r(4, 0), r(4)),
    "attention": lambda o, r: o.attention(r(75, 192), r.offsets(0, 1, 1, 35, 75), 2),
    "attention-causal": lambda o, r: o.attention(
        r(50, 120), r.offsets(0, 34, 50, dtype=torch.int64), 4, kv_heads=1, causal=True, window=9
    ),
    "attention-narrow": lambda o, r: o.attention(
        r(30, 21).T, r.offsets(0, 9, 0, 9, 21, 9)[::4], 2, scale=0.7, window=2
    ),
    "attention-no-tokens": lambda o, r: o.attention(r(0, 96), r.offsets(0, 0), 1),
    "conv": lambda o, r: o.conv2d(
        _last(r(2, 32, 6, 5)), r(40, 32, 3, 3, size=0.1), r(40), padding=1, activation="relu",
        residual=r(2, 40, 6, 5),
    ),
    "conv-stem": lambda o, r: o.conv2d(r(1, 3, 45, 41), r(8, 3, 5, 4), None, 2, (3, 1)),
    "conv-pointwise": lambda o, r: o.conv2d(r(64, 4, 5), r(32, 64, 1, 1), r(32)),
    "conv-padded-point": lambda o, r: o.conv2d(r(1, 32, 2, 130), r(3, 32, 1, 1), r(3), 1, (3, 0)),
    "conv-grouped": lambda o, r: o.conv2d(
        r(2, 10, 7, 6), r(6, 5, 2, 3), r(6), padding="same", dilation=(1, 2), groups=2
    ),
    "conv-depthwise": lambda o, r: o.conv2d(
        r(2, 32, 7, 6), r(32, 1, 3, 3), r(32), (2, 1), 1, groups=32, residual=r(32, 1, 1)
    ),
    "conv-copies": lambda o, r: o.conv2d(r(1, 3, 5, 5), r(6, 1, 3, 3), padding="valid", groups=3),
    "conv-no-items": lambda o, r: o.conv2d(r(0, 3, 5, 5), r(4, 3, 3, 3)),
    "layer_norm": lambda o, r: o.layer_norm(r(3, 4, 64), [64], r(64), r(64), residual=r(3, 4, 64)),
    "layer_norm-odd": lambda o, r: o.layer_norm(r(7, 5, 3).permute(2, 0, 1), (7, 5)),
    "layer_norm-wide": lambda o, r: o.layer_norm(r(2, 5000), [5000], r.fp32(5000), None, 0.1),
    "layer_norm-empty": lambda o, r: o.layer_norm(r(0, 8), [8]),
    "rms_norm": lambda o, r: o.rms_norm(r(5, 128)[:, 16:80], [64], r(64), 1e-3, residual=r(64)),
    "rms_norm-odd": lambda o, r: o.rms_norm(r(3, 45), [45]),
    "sum": lambda o, r: o.sum(r(70_001).abs() / 8),
    "sum-rows": lambda o, r: o.sum(r(3, 5, 200), -1, True),
    "sum-long-rows": lambda o, r: o.sum(r(2, 9000)[:, 3:], 1),
    "sum-columns": lambda o, r: o.sum(r(2, 600, 128), 1),
    "sum-wide-columns": lambda o, r: o.sum(r(3, 1100), 0),
    "sum-apart": lambda o, r: o.sum(r(3, 4, 5, 6), (0, 2)),
    "sum-permuted": lambda o, r: o.sum(r(3, 4, 1, 6).permute(3, 2, 1, 0), 2),
    "sum-expanded": lambda o, r: o.sum(r(5, 1).expand(5, 7), 1),
    "sum-scalar": lambda o, r: o.sum(r(), -1),
    "sum-nothing": lambda o, r: o.sum(r(3, 0), 1),
    "scale_add": lambda o, r: o.scale_add(r(9, 600), 1.5, r(9, 600), activation="relu"),
    "scale_add-columns": lambda o, r: o.scale_add(r(37, 5).T, r(37), r(5, 1), shift=r.fp32(37)),
    "scale_add-last": lambda o, r: o.scale_add(_last(r(2, 3, 4, 5)), -2, r(2, 3, 4, 5), shift=0.5),
    "scale_add-scalars": lambda o, r: o.scale_add(r(), r(), r()),
    "mish": lambda o, r: o.mish(r(4, 2050, size=4)[:, ::2]),
    "mish-empty": lambda o, r: o.mish(r(2, 0)),
}  # fmt: skip
CASES = [Case(*each) for each in _CASES.items()]
PLAIN = [case for case in CASES if "-" not in case.name]  # one for each op
each_case = partial(pytest.mark.parametrize, "case", ids=lambda case: case.name)
