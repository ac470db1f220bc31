"""Checking a kernel with no model."""

import torch

from crosslane.backends.cuda.lanes import setting_up
from crosslane.backends.cuda.layout import DTYPES
from crosslane.backends.cuda.own.checking import RejectedError, check_ragged
from crosslane.backends.cuda.own.ragged import Shape
from crosslane.backends.cuda.own.records import Kernel
from crosslane.backends.cuda.streams import setup_stream
from crosslane.errors import DeviceError, InputError
from crosslane.program import Activation

_ACTIVATIONS = [each for each in Activation if each is not Activation.MISH_SLOPE]  # as in models
_WEIGHTS = {"linear": ("columns", "depth"), "conv": ("filters", "height", "width", "channels")}


def check_alone(kernel: Kernel, device: str, precision: str, weight: Shape | None) -> int:
    if precision not in DTYPES:
        raise InputError(f"there is no precision {precision!r}; use {', '.join(DTYPES)}")
    sizes = _WEIGHTS[kernel.op]
    is_shape = isinstance(weight, tuple) and all(isinstance(n, int) and n > 0 for n in weight)
    if weight is not None and not (is_shape and len(weight) == len(sizes)):
        raise InputError(f"weight_shape must be ({', '.join(sizes)}), not {weight!r}")
    where, dtype = _find(device), DTYPES[precision]
    with setting_up(setup_stream(where)) if where.type == "cuda" else torch.inference_mode():
        try:
            passed = sum(check_ragged(kernel, where, dtype, each, weight) for each in _ACTIVATIONS)
        except RejectedError as error:
            raise DeviceError(f"the kernel {kernel.name} is rejected: {error}") from error.__cause__
    if not passed:
        raise DeviceError(
            f"the kernel {kernel.name} declined every call in {precision} on {device}; give a "
            "precision and a weight_shape that it handles"
        )
    return passed


def _find(device: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device == "cuda" and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if device not in ("cpu", *gpus):
        raise DeviceError(f"PyTorch has no device {device!r} here; use {', '.join(['cpu', *gpus])}")
    return torch.device(device)
