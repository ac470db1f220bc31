"""Checking a user's kernel: all of its output, and that it writes nothing else.

It runs on tensors of its own, each in the middle of a buffer, so that a stray write is seen and
spoils no model. An input's margins are NaN, so a stray read that reaches the result is seen too.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.memory import aligned
from crosslane.backends.cuda.own.calls import DeclinedError, Operands, Own, describe, expected
from crosslane.backends.cuda.own.capturing import recorded
from crosslane.backends.cuda.own.ragged import Shape, ragged
from crosslane.backends.cuda.own.records import Kernel
from crosslane.backends.cuda.tuning import TOLERANCE
from crosslane.errors import DeviceError
from crosslane.program import Activation

_MARGIN_ROWS, _MAX_MARGIN = 256, 2**22  # as far as a tile may overhang, but at most so many numbers
_MARK = -777.0  # in the margins of `out`. NaN would hide the writing of a NaN.
_SPREAD = 4  # one number may be off by so many times what the whole may
_INPUTS = ("x", "weight", "bias", "residual")


class RejectedError(DeviceError):
    """The kernel is wrong, raises, or cannot run in a graph."""


def check_ragged(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    activation: Activation,
    weight: Shape | None = None,
) -> int:
    """Return the number of calls that it did not decline."""
    passed = 0
    for like in ragged(kernel.op, dtype, activation, weight):
        try:
            check(kernel, like, device)
        except DeclinedError:
            continue
        passed += 1
    return passed


def check(kernel: Kernel, like: Operands, device: torch.device) -> Operands:
    """Try it on random operands of these shapes, and return those."""
    Own(kernel).bind(like)  # which may decline before anything is allocated
    try:
        trial = _Trial(like, device)
        launch, doing = Own(kernel).bind(trial.operands), "it"
        fault = trial.fault(launch)
        if fault is None and (replay := recorded(launch, device)):
            # New numbers, which work that was done during the capture has not seen.
            trial.operands.x.neg_()
            doing = "replayed from a CUDA graph, it"
            if fault := trial.fault(replay):
                fault += "; launch only on the current stream"
    except DeclinedError:
        raise
    except Exception as error:
        raise rejection(kernel, like, device, error) from error
    if fault:
        raise RejectedError(f"at {describe(like)}, {doing} {fault}")
    return trial.operands


def rejection(kernel: Kernel, o: Operands, device: torch.device, error: Exception) -> DeviceError:
    """What to raise for a kernel's error. It is no RejectedError if nothing can run after it."""
    try:
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
    except RuntimeError as fault:
        return DeviceError(
            f"the kernel {kernel.name} faulted at {describe(o)}, and this process cannot use "
            f"{device} again: {str(fault).partition(chr(10))[0]}; run it under compute-sanitizer"
        )
    cause = error if isinstance(error, DeviceError) else f"raised {type(error).__name__}: {error}"
    return RejectedError(f"at {describe(o)}, it {cause}")


class _Trial:
    def __init__(self, like: Operands, device: torch.device) -> None:
        random = torch.Generator(device).manual_seed(0)
        self._buffers: dict[str, Tensor] = {}
        tensors: dict[str, Any] = {}
        for name in ("out", *_INPUTS):
            if (model := getattr(like, name)) is None:
                continue
            margin = aligned(min(_MARGIN_ROWS * model.shape[-1], _MAX_MARGIN))
            size, fill = model.numel() + 2 * margin, _MARK if name == "out" else torch.nan
            self._buffers[name] = buffer = torch.full(
                (size,), fill, dtype=model.dtype, device=device
            )
            spread = model[0].numel() ** -0.5 if name == "weight" else 1
            tensors[name] = (
                buffer[margin:-margin].view(model.shape).normal_(0, spread, generator=random)
            )
        self.operands: Operands = replace(like, **tensors)

    def fault(self, launch: Launch) -> str | None:
        """What is wrong with what `launch` does, if anything."""
        out = self.operands.out.fill_(torch.nan)
        before = {name: buffer.clone() for name, buffer in self._buffers.items()}
        launch()
        got = out.clone()
        out.fill_(torch.nan)
        for name, buffer in self._buffers.items():
            if not torch.equal(buffer.view(torch.uint8), before[name].view(torch.uint8)):
                return "wrote outside of out" if name == "out" else f"wrote to {name} or beside it"
        return self._wrong(got)

    def _wrong(self, out: Tensor) -> str | None:
        tolerance = TOLERANCE[self.operands.x.dtype]
        for run, want in expected(self.operands):
            error = (out[run] - want).abs()
            excess = (error / (1 + want.abs())).nan_to_num(torch.inf, torch.inf)
            if excess.max() <= _SPREAD * tolerance and error.norm() <= tolerance * want.norm():
                continue
            at = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
            got, place = out[run][at], [run.start + at[0], *at[1:]]
            why = " (not written, or read from outside an input)" if got.isnan() else ""
            return f"gave out{place} = {float(got):.6g}{why}, and not {float(want[at]):.6g}"
        return None
