"""Compile the kernels for sm_90 with no GPU, and print which of them use wgmma."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from crosslane.backends.cuda.item_buckets import ItemBucket
from crosslane.backends.cuda.kernels import conv, launch, linear
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.link import Port
from crosslane.backends.cuda.lowering import Lowered, Span
from crosslane.backends.cuda.memory import Budget
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.cuda.staging import Bucket, bucket_size
from tests.backends import item_table, op_table, paged_table


def on_host(program, precision, max_tokens):
    """A Program's weights and one port, in a block of host memory of just the size they ask for."""
    kind = StepBucket if program.paged else ItemBucket if program.form else None
    bucket = kind.of(program, max_tokens) if kind else Bucket(bucket_size(max_tokens))
    layout, span = Layout(program, precision, bucket, pages=1), Span.of(program)
    size = layout.total_bytes + Port.device_bytes(span, layout.largest)
    block = Budget(torch.device("cpu"), None).block(size)
    return Lowered(program, layout, block), Port(span, layout.largest, block)


def compile_only(kernel, grid):
    def compile_(*args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.name in ("_attend", "_matmul"):  # no tuning would pass over these
            assert compiled.metadata.shared <= 99 * 1024, f"{compiled.name} fits only large GPUs"
        print(compiled.name, "wgmma" if "wgmma" in compiled.asm["ptx"] else "")

    return compile_


def compile_candidates(operands):
    ours = linear.Tiles, conv.Implicit, conv.Depthwise
    tiled = [c for c in operands.candidates() if isinstance(getattr(c, "candidate", c), ours)]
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
    encoders = {"encoder-64": [16, 512, 2048], "attention-2x64-biased": [512], "head": [16]}
    decoders = {
        "paged-decoder-q4_k": [1],
        "paged-window-14x128": [256],
        "attention-causal-window": [512],
        "linear-mixed": [1024],
        "linear-q8_0": [16],
        "linear-gated-residual": [64],
    }
    items = {"vit": [13], "conv-depthwise-residual": [1], "conv-stem": [1], "softmax-1000": [1]}
    items |= {"conv-1x1": [1], "window-max": [1], "squeeze-and-excite": [1], "feeds-joined": [1]}
    items |= {"scale-mish_slope": [1]}
    for case in [*op_table.CASES, *paged_table.CASES, *item_table.CASES]:
        for tokens in (encoders | decoders | items).get(case.name, []):
            program = case.program()
            lowered, port = on_host(program, "bf16" if case.name in decoders else "fp16", tokens)
            bucket = lowered.largest
            ends = port.ends(bucket, mapped=True)
            for compile_ in lowered.launches(Span.of(program), bucket, *ends, compile_candidates):
                compile_()
