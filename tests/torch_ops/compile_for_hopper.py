"""Compile for sm_90 what only single ops launch, and print which kernels load 16 bytes at once."""

import torch
from triton.runtime import JITFunction

import crosslane.torch as ct
from crosslane.torch import ops
from tests.backends.compile_for_hopper import pretend_to_have_hopper
from tests.torch_ops.conftest import cuda_kernels


def compile_only(kernel, grid):
    def compile_(*args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        ptx = compiled.asm["ptx"]
        assert "griddepcontrol" not in ptx, (
            f"{compiled.name} would start before its weights are ready"
        )
        print(compiled.name, "wide" if "ld.global.v4" in ptx else "")

    return compile_


if __name__ == "__main__":
    pretend_to_have_hopper()
    JITFunction.__getitem__, ops.kernels_for = compile_only, cuda_kernels
    x = torch.empty(4096, 768, dtype=torch.bfloat16)
    ct.sum(x.new_empty((1 << 25) + 3))
    ct.sum(x, 1)
    ct.sum(x[:128], 0)
    ct.layer_norm(x, 768)
    ct.attention(x[:20, :48], torch.tensor([0, 20]), 1)
