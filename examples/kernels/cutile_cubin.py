"""The cuTile kernel in fp16, compiled on one machine and launched on another.

    python -m examples.kernels.cutile_cubin sm_90

needs cuTile but no GPU, and writes build/cutile_linear.cubin. Given that file, `linear` needs a GPU
and cuda-core, but no cuTile.
"""

import sys
from functools import cache
from math import ceil
from pathlib import Path

import torch
from cuda import core

from examples.kernels.cuda_linear import ACTIVATIONS, launch

CUBIN = Path(__file__).parents[2] / "build" / "cutile_linear.cubin"
TILE = 128


def export(path, architecture):
    import cuda.tile as ct
    from cuda.tile import compilation

    from examples.kernels.cutile_linear import kernel

    def array(*multiples):  # of its sizes. Rows of whole 16 bytes allow Hopper's bulk copies.
        return compilation.ArrayConstraint(
            ct.float16, len(multiples), index_dtype=ct.int32, stride_lower_bound_incl=0,
            alias_groups=(), may_alias_internally=False, base_addr_divisible_by=16,
            shape_divisible_by=multiples, stride_divisible_by=(8, 1)[-len(multiples) :],
            stride_constant=(None, 1)[-len(multiples) :],
        )  # fmt: skip

    arrays = array(1, 8), array(1, 8), array(8, 8), array(8)
    convention = compilation.CallingConvention.cutile_python_v1()
    signatures = [
        compilation.KernelSignature([*arrays, number, TILE], convention, f"linear_{name}")
        for number, name in enumerate(ACTIVATIONS)
    ]
    compilation.export_kernel(
        kernel, signatures, path, gpu_code=architecture, output_format="cubin"
    )


@cache
def _load():
    return core.ObjectCode.from_cubin(CUBIN.read_bytes())


def linear(out, x, weight, bias, activation):
    (rows, depth), columns = x.shape, len(weight)
    if not x.is_cuda or x.dtype != torch.float16:
        return NotImplemented
    if activation not in ACTIVATIONS or depth % 8 or columns % 8:
        return NotImplemented
    # An array goes as its address, sizes and strides. The driver decides the threads of a block.
    arguments = [part for t in (out, x, weight, bias) for part in (t, *t.shape, *t.stride())]
    grid = ceil(columns / TILE), ceil(rows / TILE)
    return launch(_load(), f"linear_{activation}", grid, 1, *arguments)


if __name__ == "__main__":
    CUBIN.parent.mkdir(exist_ok=True)
    export(CUBIN, sys.argv[1] if len(sys.argv) > 1 else "sm_90")
    print(CUBIN)
