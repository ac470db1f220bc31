"""Loading a Model, and the settings that all of a process's models share."""

import os
from collections.abc import Sequence
from functools import partial
from types import EllipsisType

from crosslane.architectures import (
    build_decoder,
    build_encoder,
    build_vision,
    generates,
    takes_images,
)
from crosslane.backends import backends_for, open_backends
from crosslane.checkpoints import Checkpoint, open_checkpoint
from crosslane.engine import arguments
from crosslane.engine.deployment import Deployment
from crosslane.engine.generation.generator import Generator
from crosslane.engine.generation.loops import Loops
from crosslane.engine.generation.model import GeneratingModel
from crosslane.engine.generation.placing import Placement, place
from crosslane.engine.graphs import is_graph
from crosslane.engine.images.interface import ImageInterface, require_pillow
from crosslane.engine.images.model import ImageModel
from crosslane.engine.interface import Interface
from crosslane.engine.model import Model
from crosslane.engine.planning import deploy
from crosslane.errors import InputError
from crosslane.preemption.gates import set_floor
from crosslane.program import Format, Program

DEFAULT_MAX_QUEUE = 2**22  # tokens: 50 MB of them
_QUANTIZED = {"q8_0": Format.Q8_0, "q4_0": Format.Q4_0}

_gpu_memory: int | None = None
_reserve: float | None = None
_resident = False


def configure(
    *,
    gpu_memory: int | str | EllipsisType | None = ...,
    offline_floor: float | EllipsisType = ...,
    reserve: float | EllipsisType | None = ...,
    resident: bool | EllipsisType = ...,
) -> None:
    """Change the settings that all of this process's models share. The others stay as they are.

    `gpu_memory` is the budget, on each GPU, of the models that are loaded from now on: a count of
    bytes, or text such as "4GiB". The first model takes the whole of it. With None, each takes just
    what it needs.

    `offline_floor` is the share of the time that offline work gets under any online load, from 0.01
    to 1. It starts at 0.1, and a change applies at once.

    `reserve` is a share of each GPU, from 0.01 to 0.5, that the offline work of models loaded from
    now on leaves free. That work is then never suspended. With None it has the whole GPU, and is.

    `resident` lets an encoder that is loaded from now on keep a kernel running on the reserved
    share while short queries come, so that they launch nothing. It needs `reserve`.
    """
    global _gpu_memory, _reserve, _resident
    memory, share, resides = _gpu_memory, _reserve, _resident
    if gpu_memory is not ...:
        memory = None if gpu_memory is None else arguments.byte_count("gpu_memory", gpu_memory)
    if reserve is not ...:
        share = None if reserve is None else arguments.fraction("reserve", reserve, 0.01, 0.5)
    if resident is not ...:
        resides = arguments.flag("resident", resident)
    if resides and share is None:
        raise InputError(
            "resident mode runs on reserved SMs; set reserve, such as to 0.35, or resident=False"
        )
    if offline_floor is not ...:
        set_floor(arguments.fraction("offline_floor", offline_floor, 0.01, 1))
    _gpu_memory, _reserve, _resident = memory, share, resides


def load(
    name_or_path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    *,
    revision: str | None = None,
    plan: str = "auto",
    max_queue: int = DEFAULT_MAX_QUEUE,
    quantize: str | None = None,
    cache: int | str | None = None,
    gpu_layers: int | None = None,
    shares: Sequence[float] | None = None,
) -> Model:
    """Load a model from the Hugging Face hub, a folder, or a GGUF or ONNX file.

    `device` is auto (the CPU, and every NVIDIA GPU that is known to run such a model), or one or
    more of cpu, cuda[:N], sycl[:N] and reference, with commas between. Each batch goes where it
    will finish first, unless `plan` forces cpu, gpu, cpu+gpu or gpu+cpu. `precision` is auto, or
    one that `crosslane devices` lists. `threads` limits the CPU's compute threads. A call is
    refused while `max_queue` tokens are waiting. A model that is in the cache loads with no network
    request, unless `revision` names a branch or a tag. `quantize` is q8_0 or q4_0, for weights that
    are not yet quantized.

    The rest are for a model that generates text, which lives on the first device unless it is
    split. `cache` is the size of its KV cache: a count of bytes, or text such as "2GiB".
    `gpu_layers` puts so many layers on the first GPU, and the rest on the second one named or else
    on the CPU, as happens anyway if it does not fit. `shares` splits every layer, with a proportion
    for each name in `device`.
    """
    usual = name_or_path, device, precision, threads, revision, plan, max_queue
    return open_model(*usual, quantize=quantize, cache=cache, gpu_layers=gpu_layers, shares=shares)


def open_model(
    name_or_path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    plan: str = "auto",
    max_queue: int = DEFAULT_MAX_QUEUE,
    keep_all: bool = False,
    *,
    quantize: str | None = None,
    cache: int | str | None = None,
    gpu_layers: int | None = None,
    shares: Sequence[float] | None = None,
) -> Model:
    """`keep_all` is for a survey: it calibrates afresh, and keeps the mixed plans that lose."""
    max_queue = arguments.whole_number("max_queue", max_queue, 1, 2**40)
    devices = Devices(
        device,
        precision,
        threads,
        quantize=quantize,
        cache=cache,
        gpu_layers=gpu_layers,
        shares=shares,
    )
    if is_graph(name_or_path):
        from crosslane.engine.graphs.loading import open_graph  # imports onnx

        deployed = partial(devices.deploy, plan=plan, max_queue=max_queue, keep_all=keep_all)
        return open_graph(name_or_path, revision, quantize, deployed)
    checkpoint = open_checkpoint(name_or_path, revision)
    name = os.fspath(name_or_path)
    if takes_images(checkpoint):
        return ImageModel(*devices.take_images(name, checkpoint, plan, max_queue, keep_all))
    if not generates(checkpoint):
        return Model(*devices.take(name, checkpoint, plan, max_queue, keep_all))
    if keep_all:
        raise InputError(f"{name} generates text, so it has no plans to compare; load an encoder")
    return GeneratingModel(devices.take_generator(name, checkpoint, plan, max_queue))


class Devices:
    """They are opened first, so that a wrong one is refused before anything is downloaded."""

    def __init__(
        self,
        device: str,
        precision: str,
        threads: int | None,
        *,
        quantize: str | None = None,
        cache: int | str | None = None,
        gpu_layers: int | None = None,
        shares: Sequence[float] | None = None,
    ) -> None:
        if quantize is not None and not (isinstance(quantize, str) and quantize in _QUANTIZED):
            raise InputError(f'quantize must be "q8_0", "q4_0" or None, not {quantize!r}')
        self._quantize = None if quantize is None else _QUANTIZED[quantize]
        self._placement = Placement.checked(device, cache, gpu_layers, shares)
        self._may_skip = device == "auto"
        if gpu_layers is not None and isinstance(device, str) and not self._may_skip:
            device += ",cpu"  # for the other layers
        self._backends = open_backends(device, precision, threads, _gpu_memory, _reserve, _resident)
        self._asked = device, precision

    def take(
        self, name: str, checkpoint: Checkpoint, plan: str, max_queue: int, keep_all: bool = False
    ) -> tuple[Deployment, Interface]:
        program, signature = build_encoder(checkpoint, self._quantize)
        deployment = self.deploy(name, program, plan, max_queue, keep_all)
        precision = deployment.backends[0].precision
        return deployment, Interface(name, precision, signature, checkpoint.modules)

    def take_images(
        self, name: str, checkpoint: Checkpoint, plan: str, max_queue: int, keep_all: bool = False
    ) -> tuple[Deployment, ImageInterface]:
        require_pillow(name)
        if self._quantize is not None:
            raise InputError(
                f"quantize is for models of text, and {name} takes images; try the precision int8"
            )
        program, signature = build_vision(checkpoint)
        deployment = self.deploy(name, program, plan, max_queue, keep_all)
        return deployment, ImageInterface(name, deployment.backends[0].precision, signature)

    def deploy(
        self, name: str, program: Program, plan: str, max_queue: int, keep_all: bool = False
    ) -> Deployment:
        self._placement.refuse(name)
        options = {"may_skip": self._may_skip, "keep_all": keep_all}
        backends = backends_for(program, self._backends, *self._asked)
        return deploy(name, program, backends, plan, max_queue, **options)

    def take_generator(
        self, name: str, checkpoint: Checkpoint, plan: str, max_queue: int
    ) -> Generator:
        if plan != "auto":
            raise InputError(
                f"{name} generates text, so it has no plan {plan!r}; choose where it runs with "
                "device, gpu_layers or shares"
            )
        program, dialect = build_decoder(checkpoint, self._quantize), checkpoint.read_dialect()
        backends = backends_for(program, self._backends, *self._asked)
        online, offline, pages = place(program, backends, self._placement, self._may_skip)
        return Generator(Loops(name, online, offline, pages, max_queue), program, dialect)
