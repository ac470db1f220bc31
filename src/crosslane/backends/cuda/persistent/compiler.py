"""NVRTC, which PyTorch's CUDA build brings, for the persistent kernel."""

from typing import Any

from crosslane.backends.cuda.persistent.phases import UnsuitedError
from crosslane.backends.cuda.persistent.source import HEADERS


def cubin(text: str, version: tuple[int, int]) -> bytes:
    """For a GPU of this compute capability."""
    options = ["-std=c++17", f"-I{HEADERS}", "-default-device", "-arch=sm_{}{}a".format(*version)]
    try:
        from cuda.bindings import nvrtc

        (program,) = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"model.cu", 0, [], []))
    except (ImportError, RuntimeError) as error:
        raise UnsuitedError(f"NVRTC is missing: {error}") from error
    try:
        if any(nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])):
            log = bytes(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise UnsuitedError(f"NVRTC failed: {log[:-1].decode(errors='replace')}")
        image = bytes(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise RuntimeError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
