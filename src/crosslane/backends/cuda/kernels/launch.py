"""A kernel with its arguments, and the hand-over from one kernel to the next."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from crosslane.backends.cuda import capabilities

Launch = Callable[[], object]

confined: dict[int, int] = {}  # the streams that have only some of the SMs, and how many
# Kernels read their weights before `await_inputs`. Clear this if the one before may write them.
overlapping = ContextVar("overlapping", default=True)
_compiling_ahead = ContextVar("compiling ahead", default=False)
_MAX_COMPILERS = 16  # threads. Past that they only wait for the GIL.


def multiprocessors(device: torch.device) -> int:
    """That a launch on the current stream can use."""
    if device.type != "cuda":  # in Triton's interpreter
        return 2
    every = int(torch.cuda.get_device_properties(device).multi_processor_count)
    return confined.get(torch.cuda.current_stream(device).cuda_stream, every)


def bind(
    kernel: Any, grid: tuple[int, ...], out: torch.Tensor, *args: Any, **options: Any
) -> Launch:
    """Every kernel takes its output first, and the constant EARLY."""
    gpu = capabilities.of(getattr(out, "base", out).device)
    early = overlapping.get() and gpu.early_launch
    if early:
        options["launch_pdl"] = True
    if gpu.small_shared_memory:  # each further stage keeps another copy of a loop's tiles there
        options["num_stages"] = min(options.get("num_stages", 2), 2)
    options |= {"EARLY": early, "enable_fp_fusion": True}  # which Triton will cease to assume
    if _compiling_ahead.get():
        kernel.warmup(out, *args, grid=grid, **options)
    return partial(kernel[grid], out, *args, **options)


def compile_ahead(binding: Callable[[], object]) -> None:
    """Compile, side by side, every kernel that this binds. One that fails does so at its launch."""

    def run() -> None:
        _compiling_ahead.set(True)
        threads = min(len(os.sched_getaffinity(0)), _MAX_COMPILERS)
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            binding()

    copy_context().run(run)  # or Ctrl-C could leave Triton in that mode


def in_turn(*launches: Launch) -> Launch:
    return launches[0] if len(launches) == 1 else lambda: [launch() for launch in launches]


def is_wide(tensor: torch.Tensor) -> bool:
    """Whether its indices, or those of a last tile's masked end, need 64 bits."""
    return tensor.numel() >= 2**31 - 2**20


@triton.jit
def block_of(WIDE: tl.constexpr):
    return tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Call before touching the arena.

    From Hopper on, a kernel is launched while the one before it still runs, and waits here. That
    hides the launch, which is most of what an op costs on a short query.
    """
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
