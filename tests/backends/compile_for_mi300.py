"""Compile every kernel for gfx942 with no GPU, in each precision.

It prints a line for each: the precision, the kernel, its bytes of LDS, and whether it uses MFMA.
"""

from functools import partial

import torch
from triton.backends.compiler import GPUTarget

from crosslane.backends.cuda import capabilities, eager
from crosslane.backends.cuda.kernels import conv, linear, matmul
from crosslane.backends.cuda.kernels.eager import list_tiles
from crosslane.backends.cuda.kernels.matrix import Matrix
from crosslane.program import Activation, Format, Window
from tests.backends import op_table, paged_table
from tests.backends.compiling import CASES, compile_candidates, compile_case, pretend_to_have

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
CASES = CASES | {  # the widest heads take the most LDS
    "wide-heads": op_table.Case("wide", partial(op_table.masked_case, 2, 1, 256, None, 0)),
    "wide-paged": op_table.Case(
        "wide", partial(paged_table.attention_case, 2, 1, 256, None), paged=True
    ),
}
# Cases, with the tokens in a batch. A new kernel needs one that launches it.
IN_EVERY_PRECISION = [
    *[("wide-heads", 512), ("wide-paged", 1), ("paged-decoder-q4_k", 1)],
    *[("linear-q4_k", 1024), ("pool-mean", 16), ("feeds-joined", 1)],
    *[("conv-depthwise-residual", 1), ("window-max", 1), ("window-mean-whole", 1)],
    *[("softmax-1000", 1), ("scale-mish_slope", 1), ("vit", 1)],
]
# The other tiles and formats. The two 16-bit types take the same LDS.
IN_ONE = {
    "fp16": [("attention-2x64-biased", 16), ("linear-q8_0", 16), ("linear-q5_k", 128)],
    "bf16": [("wide-paged", 256), ("paged-window-14x128", 256), ("linear-mixed", 512)],
    "fp32": [("wide-paged", 256), ("linear-q4_0", 16)],
}


def inspect(precision, kernel, compiled):
    units = "mfma" if "v_mfma" in compiled.asm["amdgcn"] else "-"
    print(precision, f"{kernel.fn.__module__}.{compiled.name}", compiled.metadata.shared, units)


def compile_tiles(dtype, sizes):
    """Every candidate that Linear and Conv have, at each of these counts of rows."""
    blank, relu = partial(torch.empty, dtype=dtype), Activation.RELU
    for rows in sizes:
        compile_candidates(
            linear.Operands(blank(rows, 256), blank(rows, 512), blank(256, 512), blank(256), relu)
        )
        for channels, outputs in [(256, 256), *[(64, 64), (3, 64)] * (rows > 4096)]:
            out, x = blank(1, rows // 8, 8, outputs), blank(1, rows // 8, 8, channels)
            weights = blank(outputs, 3, 3, channels), blank(outputs)
            window = Window((3, 3), padding=(1, 1, 1, 1))
            compile_candidates(conv.Operands(out, x, *weights, window, 1, relu))


def compile_the_rest(dtype):
    """Those that only single ops or cuBLAS launch, and the one that no AMD GPU is offered."""
    x, words = torch.empty(128, 128, dtype=dtype), partial(torch.empty, dtype=torch.int32)
    eager.total(x[:1], x[None])
    list_tiles(words(3, 16), words(4), words(2), 20, 16)()
    operands = linear.Operands(x, x, x, x[0], Activation.NONE)
    linear.Tiles(64, 64, 32, 4, 2, tma=True).bind(operands)()
    matrix, floats = Matrix(Format.F32, 128, x), torch.empty(128)
    stored = matmul.Operands(x, x, matrix, floats, Activation.SILU, x, x, words(1), floats, dtype)
    matmul.Cublas().bind(stored)()


if __name__ == "__main__":
    for precision, dtype in TYPES.items():
        gpu = GPUTarget("hip", "gfx942", 64), capabilities.of_amd("gfx942")
        pretend_to_have(*gpu, partial(inspect, precision))
        for name, tokens in [*IN_EVERY_PRECISION, *IN_ONE[precision]]:
            compile_case(CASES[name], precision, tokens)
        compile_tiles(dtype, [] if precision == "bf16" else [16, 1024, 8192])
        compile_the_rest(dtype)
