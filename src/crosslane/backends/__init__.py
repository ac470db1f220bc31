"""The back ends, and the choice among them."""

import re

from crosslane.backends import reference
from crosslane.backends.base import Backend, Device, Lane
from crosslane.backends.cpu.discovery import find_cpu
from crosslane.backends.cuda.discovery import find_gpus
from crosslane.errors import DeviceError, InputError

__all__ = ["Backend", "Device", "Lane", "list_devices", "open_backend"]


def list_devices() -> list[Device]:
    """Every device, usable or not."""
    return [find_cpu(), *find_gpus(), reference.DEVICE]


def open_backend(
    device: str = "auto", precision: str = "auto", threads: int | None = None
) -> Backend:
    """`auto` is the first usable GPU that has the precision, or else the CPU."""
    if threads is not None and (type(threads) is not int or threads < 1):
        raise InputError(f"threads must be a whole number from 1, not {threads!r}")
    if device == "auto":
        device = _best_device(precision)
    if device == "cpu":
        from crosslane.backends.cpu.backend import CpuBackend

        return CpuBackend(precision, threads)
    if device == "reference":
        return reference.ReferenceBackend(precision)
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        return _open_gpu(int(match[1] or 0), precision)
    raise DeviceError(f"unknown device {device!r}; use auto, cpu, cuda, cuda:N or reference")


def _best_device(precision: str) -> str:
    for gpu in find_gpus():
        if gpu.problem is None and precision in ("auto", *gpu.precisions):
            return gpu.name
    return "cpu"


def _open_gpu(index: int, precision: str) -> Backend:
    gpus = find_gpus()
    name = f"cuda:{index}"
    gpu = next((gpu for gpu in gpus if gpu.name in (name, "cuda")), None)
    if gpu is None:
        raise DeviceError(f"there is no {name}; this machine has {', '.join(g.name for g in gpus)}")
    if gpu.problem is not None:
        raise DeviceError(f"{name} is unusable: {gpu.problem}")
    precision = gpu.choose_precision(precision)

    from crosslane.backends.cuda.backend import CudaBackend  # imports PyTorch

    return CudaBackend(index, precision)
