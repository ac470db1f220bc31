import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from crosslane.torch import ops


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where tensors go. With `interpreter`, those on the CPU take the path for CUDA."""
    if request.param != "interpreter":
        yield request.param
        return
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("there is a GPU, which runs these for real")
    parameters = request.node.callspec.params
    if parameters.get("dtype") is torch.bfloat16:
        pytest.skip("Triton's interpreter gets bf16 wrong")
    monkeypatch.setattr(ops, "kernels_for", cuda_kernels)
    with np.errstate(all="ignore"):  # in lanes that are masked
        yield "cpu"


@contextmanager
def cuda_kernels(out):
    from crosslane.backends.cuda import eager

    with eager.launching(out):
        yield eager


@pytest.fixture
def threads():
    """Sets how many, for this test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
