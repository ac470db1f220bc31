"""The persistent kernel, built against gpu_model/hardware.cuh, in the pretended back end."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.persistent import kernel
from crosslane.backends.cuda.persistent.source import HEADERS

ENTRY = """
extern "C" void launch(int blocks, const Arguments* given) {
  static thread_local const Arguments* arguments;
  arguments = given;
  model::launch(blocks, kLaunched, [] { persistent(*arguments); });
}
"""


@cache
def built(text, *_):
    with tempfile.TemporaryDirectory() as folder:
        library, model = f"{folder}/kernel.so", Path(__file__).with_name("gpu_model")
        flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC"]
        checks = ["-fsanitize=alignment,bounds", "-fno-sanitize-recover"]
        command = [
            "g++",
            *flags,
            *checks,
            f"-I{model}",
            f"-I{HEADERS}",
            "-xc++",
            "-",
            "-o",
            library,
        ]
        subprocess.run(command, input=text + ENTRY, text=True, check=True)
        return ctypes.CDLL(library).launch


def use_model(monkeypatch, blocks, shared_bytes=227 * 1024):
    """Returns a list that grows with each launch."""
    launched = []

    def launch_cooperatively(_stream, launch, blocks, _threads, _shared, arguments):
        launched.append(blocks)
        launch(blocks, ctypes.byref(arguments))

    able = capabilities.Capabilities(persistent_shared_bytes=shared_bytes)
    monkeypatch.setattr(capabilities, "of", lambda _: able)
    monkeypatch.setattr(kernel, "_loaded", built)
    monkeypatch.setattr(kernel, "multiprocessors", lambda _: blocks)
    driver = SimpleNamespace(launch_cooperatively=launch_cooperatively)
    monkeypatch.setattr(kernel, "_driver", lambda: driver)
    monkeypatch.setattr(kernel.torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    return launched
