"""The ops whose kernels have never run on a GPU. `device="auto"` keeps them off one.

Once the tests marked `gpu` pass on hardware, delete this file and its use in `backends_for`.
"""

import logging

from crosslane.backends.base import Backend
from crosslane.backends.cuda.discovery import torch_build
from crosslane.program import Attention, Linear, Lookup, Norm, Op, Pick, Program, Rope, Stored


def without_gpus_if_untried(program: Program, backends: list[Backend]) -> list[Backend]:
    is_amd = torch_build().hip is not None  # where nothing has run
    if not (is_amd or program.paged or program.form or any(map(_is_untried, program.ops))):
        return backends
    gpus = [backend for backend in backends if backend.device.startswith("cuda")]
    for gpu in gpus:
        logging.getLogger("crosslane").warning(
            "%s is left out: the kernels for this model have not been run on such a GPU yet; to "
            'opt in, name the device (device="cuda", or --device cuda)',
            gpu.device,
        )
    return [backend for backend in backends if backend not in gpus]


def _is_untried(op: Op) -> bool:
    match op:
        case Norm():
            return not op.centred
        case Linear():
            return isinstance(op.weight, Stored) or len(op.inputs) > 1
        case Attention():
            return (op.kv_heads, op.behind, op.ahead) != (op.heads, None, None)
    return isinstance(op, Lookup | Rope | Pick)
