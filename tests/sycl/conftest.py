"""Every test here that takes `device` runs on the first SYCL device."""

import os

import pytest

from crosslane.backends.sycl.backend import SyclBackend
from crosslane.backends.sycl.discovery import find_sycl


def do_without(reason):
    (pytest.fail if os.environ.get("REQUIRE_SYCL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def device():
    first = find_sycl()[0]
    if first.problem:
        do_without(f"needs SYCL: {first.problem}")
    return first


@pytest.fixture(params=["fp32", "fp16"])
def backend(request, device):
    return SyclBackend(device, request.param)
