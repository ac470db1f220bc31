"""No kernel has run on an AMD GPU, so `device="auto"` leaves those out.

Once the tests marked `gpu` pass on one, delete this file and its use in `backends_for`.
"""

import logging

from crosslane.backends.base import Backend
from crosslane.backends.cuda.discovery import torch_build


def without_untried_gpus(backends: list[Backend]) -> list[Backend]:
    if torch_build().hip is None:
        return backends
    gpus = [backend for backend in backends if backend.device.startswith("cuda")]
    for gpu in gpus:
        logging.getLogger("crosslane").warning(
            "%s is left out: our kernels have not been run on an AMD GPU yet; to opt in, name the "
            'device (device="cuda", or --device cuda)',
            gpu.device,
        )
    return [backend for backend in backends if backend not in gpus]
