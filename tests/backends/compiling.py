"""Lowering Programs and compiling their kernels, for a GPU that is not there."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.runtime import JITFunction, driver

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.item_buckets import ItemBucket
from crosslane.backends.cuda.kernels import chain, conv, linear, matmul, team_linear
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.link import Port
from crosslane.backends.cuda.lowering import Lowered, Span
from crosslane.backends.cuda.memory import Budget
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.cuda.staging import Bucket, bucket_size
from tests.backends import item_table, op_table, paged_table

CASES = {case.name: case for case in [*op_table.CASES, *paged_table.CASES, *item_table.CASES]}


def on_host(program, precision, max_tokens):
    """A Program's weights and one port, in a block of host memory of just the size they ask for."""
    kind = StepBucket if program.paged else ItemBucket if program.form else None
    bucket = kind.of(program, max_tokens) if kind else Bucket(bucket_size(max_tokens))
    layout, span = Layout(program, precision, bucket, pages=1), Span.of(program)
    size = layout.total_bytes + Port.device_bytes(span, layout.largest)
    block = Budget(torch.device("cpu"), None).block(size)
    return Lowered(program, layout, block), Port(span, layout.largest, block)


def pretend_to_have(target, able, inspect):
    """From now on a launch only compiles, and gives `inspect` the kernel and what it became."""

    def compile_only(kernel, grid):
        return lambda *args, **options: inspect(kernel, kernel.warmup(*args, grid=grid, **options))

    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    driver.set_active(gpu)
    JITFunction.__getitem__ = compile_only
    capabilities.of = lambda _: able


def compile_candidates(operands):
    ours = linear.Tiles, conv.Implicit, conv.Depthwise, matmul.Vector, matmul.Tiles
    ours += team_linear.Turns, team_linear.Handover, chain.Fused
    tiled = [c for c in operands.candidates() if isinstance(getattr(c, "candidate", c), ours)]
    for candidate in tiled:
        candidate.bind(operands)()
    return tiled[0]


def compile_case(case, precision, tokens):
    program = case.program()
    lowered, port = on_host(program, precision, tokens)
    bucket = lowered.largest
    ends = port.ends(bucket, mapped=True)
    for compile_ in lowered.launches(Span.of(program), bucket, *ends, compile_candidates):
        compile_()


def lines_from(module):
    """What a script prints. It gets its own process, since this one has Triton's interpreter."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", module], Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()
