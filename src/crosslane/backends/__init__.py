"""The back ends, and the choice among them."""

import copy
import logging
import re

from crosslane.backends import reference
from crosslane.backends.base import Backend, Device, Lane
from crosslane.backends.cpu import topology
from crosslane.backends.cpu.discovery import find_cpu
from crosslane.backends.cuda.discovery import find_gpus
from crosslane.backends.cuda.fp8 import LEAST_WEIGHTS, scales_of
from crosslane.backends.cuda.untried import without_untried_gpus
from crosslane.backends.sycl import discovery as sycl
from crosslane.errors import DeviceError, InputError
from crosslane.program import Attention, Program

__all__ = ["Backend", "Device", "Lane", "backends_for", "list_devices", "open_backends"]

_NUMBERED = r"(cuda|sycl)(?::([0-9]{1,4}))?"


def list_devices() -> list[Device]:
    """Every device, usable or not."""
    return [find_cpu(), *find_gpus(), *sycl.find_sycl(), reference.DEVICE]


def open_backends(
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    gpu_memory: int | None = None,
    reserve: float | None = None,
    resident: bool = False,
) -> list[Backend]:
    """Open `auto`, a name, or names with commas between. The CPU, if it is there, comes last.

    `auto` is every usable CUDA GPU that has the precision, and the CPU. Beside another device, the
    CPU stands in with its own best precision for one that it lacks.
    """
    if threads is not None and (type(threads) is not int or threads < 1):
        raise InputError(f"threads must be a whole number from 1, not {threads!r}")
    if device == "auto":
        usable = (gpu for gpu in find_gpus() if gpu.problem is None)
        chosen = [*(gpu for gpu in usable if precision in ("auto", *gpu.precisions)), find_cpu()]
        if len(chosen) == 1 and precision == "fp8":
            whys = (f"{gpu.name}: {gpu.problem or f'{gpu.model} has none'}" for gpu in find_gpus())
            raise DeviceError(
                f"fp8 needs an NVIDIA GPU from Ada or Hopper on ({'; '.join(whys)}); on the cpu, "
                "use int8"
            )
        if len(chosen) == 1:
            sycl.mention_gpus()
    else:
        names = device.split(",") if isinstance(device, str) else [device]
        named = {found.name: found for found in map(_find, names)}
        chosen = sorted(named.values(), key=lambda found: found.name == "cpu")
    others = [found for found in chosen if found.name != "cpu"]
    settings = gpu_memory, reserve, resident
    backends = [_open(one, one.choose_precision(precision), *settings) for one in others]
    if len(others) < len(chosen):
        from crosslane.backends.cpu.backend import CpuBackend

        if others and precision not in chosen[-1].precisions:
            precision = "auto"
        near = topology.cpus_near({node for other in others for node in other.numa_nodes})
        backends.append(CpuBackend(precision, threads, cpus=near))
    return backends


def backends_for(
    program: Program, backends: list[Backend], device: str, precision: str
) -> list[Backend]:
    """Settle what `auto` left open in `open_backends(device, precision)`, given the model.

    A decoder's activations can pass the range of fp16, so on a GPU it gets bf16.
    """
    if device == "auto":
        backends = without_untried_gpus(backends)
    is_decoder = any(isinstance(op, Attention) and op.ahead == 0 for op in program.ops)
    usual = "bf16" if is_decoder else "fp16"
    if precision == "fp8" and not scales_of(program).weights:
        logging.getLogger("crosslane").warning(
            "this model runs in %s: fp8 is for the BERT family and vision transformers, where a "
            "matrix is not quantized and has %s weights or more",
            usual,
            f"{LEAST_WEIGHTS:,}",
        )
    elif precision != "auto" or not is_decoder:
        return backends
    return [_in(usual, each) if each.device.startswith("cuda") else each for each in backends]


def _in(precision: str, gpu: Backend) -> Backend:
    other = copy.copy(gpu)  # another model may be using this one
    other.precision = precision
    return other


def _find(name: object) -> Device:
    name = name.strip() if isinstance(name, str) else name
    if name == "cpu":
        return find_cpu()
    if name == "reference":
        return reference.DEVICE
    if not (isinstance(name, str) and (match := re.fullmatch(_NUMBERED, name))):
        raise DeviceError(
            f"unknown device {name!r}; use auto, or one or more of cpu, cuda, cuda:N, sycl, "
            "sycl:N and reference, with commas between"
        )
    kind, name = match[1], f"{match[1]}:{int(match[2] or 0)}"
    gpus = find_gpus() if kind == "cuda" else sycl.find_sycl()
    gpu = next((gpu for gpu in gpus if gpu.name in (name, kind)), None)
    if gpu is None:
        raise DeviceError(f"there is no {name}; this machine has {', '.join(g.name for g in gpus)}")
    if gpu.problem is not None:
        raise DeviceError(f"{name} is unusable: {gpu.problem}")
    return gpu


def _open(
    device: Device, precision: str, gpu_memory: int | None, reserve: float | None, resident: bool
) -> Backend:
    if device is reference.DEVICE:
        return reference.ReferenceBackend(precision)
    if device.name.startswith("sycl"):
        from crosslane.backends.sycl.backend import SyclBackend

        return SyclBackend(device, precision, gpu_memory)
    from crosslane.backends.cuda.backend import CudaBackend  # imports PyTorch

    return CudaBackend(device, precision, gpu_memory, reserve, resident)
