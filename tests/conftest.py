"""Fixtures for every test: the devices to run on, and checkpoints to run."""

import os
import shutil
import signal
from dataclasses import dataclass
from functools import cache

import pytest

import crosslane
from crosslane.backends import Lane
from crosslane.backends.cpu.discovery import find_cpu
from crosslane.backends.cuda.discovery import find_gpus
from tests.engine.watching import Lanes


@dataclass(frozen=True)
class Target:
    """A device at a precision, with the accuracy that it promises."""

    device: str
    precision: str

    def load(self, model):
        return crosslane.load(model, self.device, self.precision)

    @property
    def least_cosine(self):
        return {"fp32": 0.99999, "bf16": 0.9999, "fp16": 0.9999, "int8": 0.99}[self.precision]

    @property
    def score_tolerance(self):
        """For rerank scores and class probabilities. The bound for int8 is not a promise."""
        return {"fp32": 0.001, "bf16": 0.02, "fp16": 0.02, "int8": 0.1}[self.precision]


@cache
def _first_device(kind):
    """Not through `list_devices`, which would start SYCL's runtime in every run."""
    return find_cpu() if kind == "cpu" else find_gpus()[0]


# Triton reads this when it is first imported, which a folder's conftest may do, through
# Transformers, before any hook runs. With a GPU, the real kernels are tested instead.
if _first_device("cuda").problem:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := _first_device("cuda").problem):
        pytest.skip(f"needs a GPU: {problem}")


@pytest.fixture(
    params=[
        "cpu-fp32",
        "cpu-bf16",
        "cpu-int8",
        pytest.param("cuda-fp16", marks=pytest.mark.gpu),
        pytest.param("cuda-bf16", marks=pytest.mark.gpu),
        pytest.param("cuda-fp32", marks=pytest.mark.gpu),
    ]
)
def target(request):
    device, precision = request.param.split("-")
    if precision not in _first_device(device).precisions:
        pytest.skip(f"this machine's {device} has no {precision}")
    return Target(device, precision)


@pytest.fixture
def lanes(monkeypatch):
    lanes = Lanes(Lane.run_timed)
    monkeypatch.setattr(Lane, "run_timed", lambda *args, **named: lanes.run_timed(*args, **named))
    return lanes


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, head, **config)` is the folder of a small random checkpoint. Do not edit it."""

    @cache
    def folder(family="bert", head="embedder", **config):
        from tests.tiny_checkpoints import save_checkpoint  # imports PyTorch

        return save_checkpoint(tmp_path_factory.mktemp(f"{family}-{head}"), family, head, **config)

    return folder


@pytest.fixture
def editable(tiny, tmp_path):
    """Like `tiny`, but a copy for this test alone."""
    return lambda *args, **config: shutil.copytree(tiny(*args, **config), tmp_path / "model")


@pytest.fixture(scope="session")
def hub_model():
    """`hub_model(name)` is the name, or a skip if we are offline and it is not in the cache."""
    from huggingface_hub import constants, try_to_load_from_cache

    def require(name):
        cached = isinstance(try_to_load_from_cache(name, "model.safetensors"), str)
        if constants.HF_HUB_OFFLINE and not cached:
            pytest.skip(f"HF_HUB_OFFLINE is set, and {name} is not in the cache")
        return name

    return require
