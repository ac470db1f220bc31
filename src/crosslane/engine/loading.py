"""Loading a Model, and the settings that all of a process's models share."""

import os

from crosslane.architectures import build_encoder
from crosslane.backends import open_backends
from crosslane.checkpoints import open_checkpoint
from crosslane.engine import arguments
from crosslane.engine.model import Model
from crosslane.engine.planning import deploy

DEFAULT_MAX_QUEUE = 2**22  # tokens: 50 MB of them

_gpu_memory: int | None = None


def configure(*, gpu_memory: int | str | None) -> None:
    """Set the memory budget, on each GPU, of all the models that are loaded from now on.

    It is a count of bytes, or text such as "4GiB". The first model takes the whole of it. With
    None, each model takes just what it needs.
    """
    global _gpu_memory
    _gpu_memory = None if gpu_memory is None else arguments.byte_count("gpu_memory", gpu_memory)


def load(
    name_or_path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    *,
    revision: str | None = None,
    plan: str = "auto",
    max_queue: int = DEFAULT_MAX_QUEUE,
) -> Model:
    """Load a model from the Hugging Face hub or from a folder.

    `device` is auto (the CPU and every usable GPU), or one or more of cpu, cuda, cuda:N and
    reference, with commas between. Each batch goes where it will finish first, unless `plan`
    forces cpu, gpu, cpu+gpu or gpu+cpu. `precision` is auto, or one that `crosslane devices`
    lists. `threads` limits the CPU's compute threads. A call is refused while `max_queue` tokens
    are waiting. A model that is in the cache loads with no network request, unless `revision`
    names a branch or a tag.
    """
    return open_model(name_or_path, device, precision, threads, revision, plan, max_queue)


def open_model(
    name_or_path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    plan: str = "auto",
    max_queue: int = DEFAULT_MAX_QUEUE,
    keep_all: bool = False,
) -> Model:
    """`keep_all` is for a survey: it calibrates afresh, and keeps the mixed plans that lose."""
    max_queue = arguments.whole_number("max_queue", max_queue, 1, 2**40)
    backends = open_backends(device, precision, threads, _gpu_memory)
    checkpoint = open_checkpoint(name_or_path, revision)
    program, signature = build_encoder(checkpoint)
    name, may_skip = os.fspath(name_or_path), device == "auto"
    deployment = deploy(
        name, program, backends, plan, max_queue, may_skip=may_skip, keep_all=keep_all
    )
    return Model(deployment, signature, checkpoint.modules)
