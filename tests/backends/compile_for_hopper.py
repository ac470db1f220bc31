"""Compile the kernels for sm_90 with no GPU, and print which of them use wgmma."""

from functools import partial

from triton.backends.compiler import GPUTarget

from crosslane.backends.cuda import capabilities, chains, fp8
from tests.backends import fp8_model, op_table
from tests.backends.compiling import CASES, compile_case, pretend_to_have


def inspect(_, compiled):
    if compiled.name in ("_attend", "_matmul"):  # no tuning would pass over these
        assert compiled.metadata.shared <= 99 * 1024, f"{compiled.name} fits only large GPUs"
    assert compiled.metadata.shared <= 227 * 1024, f"{compiled.name} does not fit"
    ptx = compiled.asm["ptx"]
    print(compiled.name, *(word for word in ("wgmma", "f32.e4m3.e4m3", "satfinite") if word in ptx))


def pretend_to_have_hopper(inspect=inspect):
    pretend_to_have(GPUTarget("cuda", 90, 32), capabilities.of_nvidia((9, 0)), inspect)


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
    for name, sizes in (encoders | decoders | items).items():
        for tokens in sizes:
            compile_case(CASES[name], "bf16" if name in decoders else "fp16", tokens)
    minilm = op_table.Case("minilm", partial(op_table.encoder_case, 384, 12))
    for precision in ("fp16", "fp8"):
        compile_case(minilm, precision, chains.LEAST_ROWS)
    fp8.LEAST_WEIGHTS = 0
    for case, tokens in [(fp8_model.POST_NORM, 16), (fp8_model.PRE_NORM, 2048)]:
        compile_case(case, "fp8", tokens)
