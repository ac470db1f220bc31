import pytest

from crosslane.backends.cpu import _native

INSTRUCTION_SETS = ["amx", "avx512_bf16", "avx512", "avx2_vnni", "avx2", "portable", "amx_model"]


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request):
    for kernels in _native.usable_kernels():
        if kernels.name == request.param:
            return kernels
    return pytest.skip(f"this CPU has no {request.param}")
