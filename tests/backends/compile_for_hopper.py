"""Compile an encoder's kernels for sm_90 with no GPU, and print which of them use wgmma."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from crosslane.backends.cuda.kernels import launch, linear
from crosslane.backends.cuda.lowering import Lowered
from crosslane.backends.cuda.staging import Bucket
from tests.backends.op_table import CASES


def compile_only(kernel, grid):
    def compile_(*args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        print(compiled.name, "wgmma" if "wgmma" in compiled.asm["ptx"] else "")

    return compile_


def compile_candidates(operands):
    tiled = [c for c in linear.candidates(operands) if isinstance(c, linear.Tiles)]
    for candidate in tiled:
        candidate.bind(operands)()
    return tiled[0]


def pretend_to_have_hopper():
    hopper = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    driver.set_active(hopper)
    JITFunction.__getitem__ = compile_only
    launch.is_hopper_or_later = linear.is_hopper_or_later = lambda _: True


if __name__ == "__main__":
    pretend_to_have_hopper()
    wanted = {"encoder-64": [16, 512, 2048], "attention-2x64-biased": [512], "head": [16]}
    for case in CASES:
        for tokens in wanted.get(case.name, []):
            lowered = Lowered(case.program(), torch.device("cpu"), "fp16", tokens)
            for compile_ in lowered.launches(Bucket(tokens), compile_candidates):
                compile_()
