"""The work, and who does it. Each case's first contestant, run in fp32, is its reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from math import prod
from pkgutil import resolve_name

import torch
from torch import Tensor
from torch.nn import functional

import crosslane.torch as ours
from benchmarks import BenchmarkError
from benchmarks.kernels.records import COPY, MULTIPLY, OURS, TWO_KERNELS

Shape = tuple[int, ...]
Contestants = dict[str, Callable[..., Tensor]]


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    operands: tuple[Shape, ...]  # those with four dimensions are channels-last
    result: Shape
    contestants: Contestants
    flops: int = 0

    @property
    def elements(self) -> int:
        return sum(map(prod, (*self.operands, self.result)))


def cases(device: torch.device, dtype: torch.dtype, small: bool) -> Iterator[Case]:
    gpu = device.type == "cuda"
    # The rows of a stream, the side of a square matrix, and the items of a batch.
    rows, side, items = (16, 128, 1) if small else (65536, 8192, 128) if gpu else (16384, 2048, 16)
    gemm = "cuBLAS" if gpu else "oneDNN" if dtype != torch.float32 else "MKL"
    stream, square = (rows, 1024), (side, side)
    copies = {"clone": torch.clone, "times one": lambda x: x * 1}
    yield Case(COPY, _sizes(stream), (stream,), stream, copies)
    multiply = {gemm: functional.linear} | ({"oneDNN": _one_dnn} if gemm == "MKL" else {})
    yield Case(MULTIPLY, _sizes((side,) * 3), (square, square), square, multiply, 2 * side**3)
    yield from _streams(stream)
    yield _linear("linear, one row", (1, side, 2 * side), gemm, None)
    yield _linear("linear", (side, 3072, 768), gemm, None)
    yield _linear("linear, GELU", (side, 768, 3072), gemm, "gelu")
    yield _attention(items, 32 if small else 512, device)
    yield _conv(items, 28, 128, 128, 3, gpu)
    yield _conv(items, 14, 1024, 256, 1, gpu)
    if gpu:
        yield from _examples((side // 2,) * 3)


def _streams(shape: Shape) -> Iterator[Case]:
    """Work that is bound by memory."""
    rows, width = shape
    row, shift = (width,), torch.tensor(0.5)

    def case(name, operands, theirs, mine, result=shape):
        return Case(name, _sizes(shape), operands, result, {"PyTorch": theirs, OURS: mine})

    def normalize(norm, x, *affine):
        return norm(x, row, *affine, eps=1e-5)

    def fused(name, operands, scale_add, mine):
        contestants = {
            f"PyTorch, {TWO_KERNELS}": lambda *tensors: scale_add(*tensors).relu(),
            f"{OURS}, {TWO_KERNELS}": lambda *t: ours.scale_add(mine(*t), 1.0, activation="relu"),
            OURS: partial(mine, activation="relu"),
        }
        return Case(name, _sizes(shape), operands, shape, contestants)

    yield fused(  # moves 2 tensors for the separate kernels' 4
        "scale-add-ReLU",
        (shape,),
        lambda x: torch.add(shift, x, alpha=1.5),
        lambda x, **fuse: ours.scale_add(x, 1.5, shift=0.5, **fuse),
    )
    yield fused(  # 3 for 5
        "scale-add-ReLU, residual",
        (shape, shape),
        lambda x, residual: torch.add(residual, x, alpha=1.5),
        lambda x, residual, **fuse: ours.scale_add(x, 1.5, residual, **fuse),
    )
    for name, vectors in (("layer_norm", 2), ("rms_norm", 1)):
        norms = (partial(normalize, getattr(home, name)) for home in (functional, ours))
        yield case(name, (shape, *[row] * vectors), *norms)
    yield case("sum", (shape,), torch.sum, ours.sum, ())
    yield case("sum of each row", (shape,), lambda x: x.sum(1), lambda x: ours.sum(x, 1), (rows,))
    yield case("mish", (shape,), functional.mish, ours.mish)
    slopes = torch.ops.aten.mish_backward, torch.ops.crosslane.mish_backward
    yield case("mish backward", (shape, shape), *slopes)


def _linear(
    name: str, sizes: Shape, gemm: str, activation: str | None, others: Contestants | None = None
) -> Case:
    rows, depth, columns = sizes

    def theirs(x, weight, bias):
        if activation is None:
            return functional.linear(x, weight, bias)
        return torch._addmm_activation(bias, x, weight.T, use_gelu=activation == "gelu")

    contestants = {
        gemm: theirs,
        OURS: partial(ours.linear, activation=activation),
        **(others or {}),
    }
    if gemm == "MKL":
        contestants = {
            gemm: theirs,
            "oneDNN": partial(_one_dnn, activation=activation),
        } | contestants
    operands, flops = ((rows, depth), (columns, depth), (columns,)), 2 * prod(sizes) * (rows > 1)
    return Case(name, _sizes(sizes), operands, (rows, columns), contestants, flops)


def _one_dnn(x, weight, bias=None, activation=None):
    """In fp32, PyTorch's own linear goes to MKL."""
    form = "none" if activation == "gelu" else ""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation or "none", [], form)


def _attention(sequences: int, length: int, device: torch.device) -> Case:
    heads, width, tokens = 12, 64, sequences * length
    offsets = torch.arange(0, tokens + 1, length, dtype=torch.int32, device=device)

    def theirs(qkv):
        q, k, v = qkv.view(sequences, length, 3, heads, width).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(tokens, -1)

    return Case(
        "attention",
        f"{sequences} x {length} tokens, {heads} heads of {width}",
        ((tokens, 3 * heads * width),),
        (tokens, heads * width),
        {"SDPA": theirs, OURS: lambda qkv: ours.attention(qkv, offsets, heads)},
        4 * tokens * length * heads * width,
    )


def _conv(items: int, side: int, channels: int, filters: int, size: int, gpu: bool) -> Case:
    pad, one = size // 2, (1, 1)
    library = "cuDNN" if gpu else "oneDNN"
    contestants = {library: lambda *tensors: functional.conv2d(*tensors, padding=pad).relu_()}
    if gpu:
        fused = torch.cudnn_convolution_relu
        contestants["cuDNN, fused"] = lambda *tensors: fused(*tensors, one, (pad, pad), one, 1)
    contestants[OURS] = partial(ours.conv2d, padding=pad, activation="relu")
    x, result = (items, channels, side, side), (items, filters, side, side)
    operands = x, (filters, channels, size, size), (filters,)
    flops = 2 * prod(result) * channels * size**2
    name, shape = f"conv {size}x{size}, ReLU", f"{_sizes(x)} to {filters}"
    return Case(name, shape, operands, result, contestants, flops)


def _examples(sizes: Shape) -> Iterator[Case]:
    def example(where):
        def run(x, weight, bias):
            out = x.new_empty(len(x), len(weight))
            kernel = resolve_name(f"examples.kernels.{where}")
            if kernel(out, x, weight, bias, "relu") is NotImplemented:
                raise BenchmarkError("it declines this shape")
            return out

        return run

    compiles = find_spec("cuda") and find_spec("cuda.tile")
    groups = {
        "matmul ladder": {
            "naive": "cuda_linear:naive",
            "tiled": "cuda_linear:tiled",
            "Tensor Core": "cuda_linear:linear",
        },
        "examples": {
            "CUDA C++": "cuda_linear:linear",
            "Triton": "triton_linear:linear",
            "Warp": "warp_linear:linear",
            "cuTile": "cutile_linear:linear" if compiles else "cutile_cubin:linear",
        },
    }
    for name, kernels in groups.items():
        others = {label: example(where) for label, where in kernels.items()}
        yield _linear(name, sizes, "cuBLAS", "relu", others)


def _sizes(shape: Shape) -> str:
    return " x ".join(map(str, shape))
