"""What a GPU can do. The kernels ask here, and never by its vendor or its version."""

from dataclasses import dataclass
from functools import cache

import torch

from crosslane.backends.cuda.kernels import gluon

# A timing would make the size of a batch, and so the last bits of its results, depend on what else
# was running at load.
_SM_FLOPS = {(8, 0): 2.2e12, (9, 0): 4.2e12, (10, 0): 8e12}
_CU_FLOPS = {"gfx942": 1.8e12, "gfx950": 4e12}  # not measured: 40% of the published peak
_OTHER_FLOPS = 1e12
_SHARED_BYTES = {9: 227 * 1024, 10: 227 * 1024}


@dataclass(frozen=True)
class Capabilities:
    early_launch: bool = False  # a kernel can start while the one before it runs
    bulk_copies: bool = False  # TMA
    warp_groups: bool = False  # wgmma, which later GPUs have dropped, through Gluon
    cudnn: bool = True  # PyTorch's ROCm build says that it is available, and means MIOpen
    small_shared_memory: bool = False  # a program has 64 KiB, and not 99 or more
    persistent_shared_bytes: int = 0  # of a block of the persistent kernel, if that can run
    flops: float = _OTHER_FLOPS  # that one multiprocessor sustains in 16 bits


def of_nvidia(version: tuple[int, int]) -> Capabilities:
    hopper, flops = version >= (9, 0), _SM_FLOPS.get(version, _OTHER_FLOPS)
    shared, wgmma = _SHARED_BYTES.get(version[0], 0), version == (9, 0) and gluon.is_usable()
    return Capabilities(hopper, hopper, wgmma, persistent_shared_bytes=shared, flops=flops)


def of_amd(architecture: str) -> Capabilities:
    flops = _CU_FLOPS.get(architecture, _OTHER_FLOPS)
    return Capabilities(cudnn=False, small_shared_memory=True, flops=flops)


@cache
def of(device: torch.device) -> Capabilities:
    if device.type != "cuda":  # in Triton's interpreter
        return Capabilities()
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # where gfx942 has the version 9.4, and would pass for Hopper
        return of_amd(gpu.gcnArchName.partition(":")[0])
    return of_nvidia((gpu.major, gpu.minor))
