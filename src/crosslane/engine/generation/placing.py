"""From a decoder and some devices to its lanes: where its layers go, and the size of its cache."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from crosslane.backends import Backend
from crosslane.backends.cpu import topology
from crosslane.engine import arguments
from crosslane.engine.dispatch import log
from crosslane.engine.generation.pipeline import Part, Pipeline
from crosslane.errors import DeviceError, InputError
from crosslane.program import Program
from crosslane.program.splits import Stages, by_layers, by_rows, layer_count
from crosslane.scheduling.sequences import LEAST_PAGES, pages_for

# The default cache holds the context, and so many tokens or contexts if that is more.
_ROOMY_TOKENS, _ROOMY_CONTEXTS = 2**15, 64
_SHARE = 0.25  # of a device's spare memory, which it takes at most
_USEFUL_TOKENS = 4096  # unless it needs more to hold these. With less room, a model does not fit.

Placed = tuple[Pipeline, Pipeline, int]  # the online lanes, the offline ones, and their pages


@dataclass(frozen=True)
class Placement:
    """What the user has asked for. None leaves it to us."""

    cache: int | None = None  # bytes, over all the devices
    gpu_layers: int | None = None
    shares: tuple[float, ...] | None = None  # in the order of the back ends

    @classmethod
    def checked(cls, device: str, cache: object, gpu_layers: object, shares: object) -> Self:
        if gpu_layers is not None and shares is not None:
            raise InputError("both gpu_layers and shares were given; split the model in one way")
        return cls(
            None if cache is None else arguments.byte_count("cache", cache),
            None
            if gpu_layers is None
            else arguments.whole_number("gpu_layers", gpu_layers, 0, 2**20),
            None if shares is None else _shares(device, shares),
        )

    def refuse(self, name: str) -> None:
        """For a model that generates no text."""
        for keyword, value in vars(self).items():
            if value is not None:
                raise InputError(
                    f"{keyword} is for models that generate text, and {name} does not; leave it out"
                )


def _shares(device: str, shares: object) -> tuple[float, ...]:
    names = [name.strip() for name in str(device).split(",")]
    if not isinstance(shares, list | tuple) or len(shares) != len(names) or device == "auto":
        raise InputError(
            'shares must be a list with a number for each name in device, as in device="cuda,cpu" '
            f"and shares=[3, 1]; device is {device!r}"
        )
    checked = [arguments.fraction("each of shares", share, 1e-6, 1e6) for share in shares]
    pairs = sorted(zip(names, checked, strict=True), key=lambda pair: pair[0] == "cpu")
    return tuple(share for _, share in pairs)  # as in `open_backends`, the cpu comes last


def place(program: Program, backends: list[Backend], asked: Placement, may_skip: bool) -> Placed:
    """`may_skip` goes on to the next device, if one cannot take the model."""
    if asked.shares is not None:
        if len(backends) != len(asked.shares):
            raise InputError("device names one device twice; give each one once, with its share")
        stages = by_rows(program, asked.shares) if backends[1:] else _whole(program)
        return _compile(stages, backends, asked.cache)
    cpu = [backend for backend in backends if backend.device == "cpu"]
    *others, last = backends
    rest = cpu if may_skip or len(others) < 2 else [others[1]]  # of the layers
    if asked.gpu_layers == 0:
        return _compile(_whole(program), rest, asked.cache)
    if asked.gpu_layers is not None:
        if not others:
            raise DeviceError(
                "gpu_layers needs a GPU, and only the cpu is in use; name the GPU in device, or "
                "leave gpu_layers out"
            )
        return _compile(_layers(program, asked.gpu_layers), [backends[0], *rest], asked.cache)
    for backend in others if may_skip else ():
        try:
            return _on(program, backend, cpu, asked.cache)
        except DeviceError as error:
            log.warning("%s is left out: %s", backend.device, error)
    if may_skip or not others:
        return _compile(_whole(program), [last], asked.cache)
    return _on(program, backends[0], cpu, asked.cache)


def _whole(program: Program) -> Stages:
    return [[(0, program)]]


def _layers(program: Program, first: int) -> Stages:
    return by_layers(program, first) if first < layer_count(program) else _whole(program)


def _on(program: Program, backend: Backend, cpu: list[Backend], cache: int | None) -> Placed:
    """As many layers as fit there, and the rest on the cpu."""
    backends, layers = [backend, *cpu], layer_count(program)

    def is_too_many(first: int) -> bool:
        loads = _loads(_layers(program, first), backends)
        pages = _least_pages(program) if cache is None else _pages_in(cache, loads)
        return backend.spare_bytes(loads[backend]) < pages * backend.page_bytes(loads[backend])

    first = layers
    if cpu and is_too_many(layers):
        if not (first := bisect_left(range(1, layers), True, key=is_too_many)):
            raise DeviceError(
                f"{backend.device} has no room for even one layer of the model; free some of its "
                "memory, quantize the model, or use the cpu"
            )
        log.warning(
            "%s has room for %d of the model's %d layers, so the rest are on the cpu",
            *(backend.device, first, layers),
        )
    return _compile(_layers(program, first), backends, cache)


def _loads(stages: Stages, backends: Sequence[Backend]) -> dict[Backend, Program]:
    """All that each device holds, as one Program: to be weighed, not run."""
    loads: dict[Backend, Program] = {}
    for index, part in (pair for stage in stages for pair in stage):
        so_far = loads.get(backends[index])
        loads[backends[index]] = replace(part, ops=so_far.ops + part.ops) if so_far else part
    return loads


def _least_pages(program: Program) -> int:
    return pages_for(min(program.max_length, _USEFUL_TOKENS))


def _pages_in(cache: int, loads: dict[Backend, Program]) -> int:
    page = sum(backend.page_bytes(load) for backend, load in loads.items())
    if cache < LEAST_PAGES * page:
        least = math.ceil(LEAST_PAGES * page / 2**20)
        raise InputError(
            f"a cache of {cache:,} bytes is too small for this model; give it {least}MiB"
        )
    return cache // page


def _count_pages(loads: dict[Backend, Program], cache: int | None) -> int:
    program = next(iter(loads.values()))
    room = {
        backend: backend.spare_bytes(load) / size
        for backend, load in loads.items()
        if (size := backend.page_bytes(load))
    }
    tightest = min(room, key=room.__getitem__)
    if cache is not None:
        pages = _pages_in(cache, loads)
    else:
        roomy = min(_ROOMY_TOKENS, _ROOMY_CONTEXTS * program.max_length)
        modest = max(_SHARE * room[tightest], min(_least_pages(program), room[tightest]))
        pages = int(max(min(pages_for(max(program.max_length, roomy)), modest), LEAST_PAGES))
    if pages > room[tightest]:
        way_out = "choose a smaller model" if program.is_quantized else "quantize it"
        way_out = way_out if cache is None else "choose a smaller cache"
        if tightest.device != "cpu" and len(loads) == 1:
            way_out += f', or name the device "{tightest.device},cpu" so that the cpu takes layers'
        raise DeviceError(
            f"{tightest.device} does not have the memory for the model and its cache; {way_out}"
        )
    return pages


def _compile(stages: Stages, backends: Sequence[Backend], cache: int | None) -> Placed:
    pages = _count_pages(_loads(stages, backends), cache)
    online: list[list[Part]] = [[] for _ in stages]
    offline: list[list[Part]] = [[] for _ in stages]
    with ExitStack() as unless_done:
        for number, stage in enumerate(stages):
            for index, program in stage:
                backend = backends[index]
                with topology.running_on(backend.cpus):
                    lane = backend.compile_paged(program, pages)
                    unless_done.callback(lane.close)
                    yielding = backend.compile_offline(program, lane)
                    unless_done.callback(yielding.close)
                lane.warm()
                yielding.warm()
                online[number].append(Part(backend, lane, offline=False))
                offline[number].append(Part(backend, yielding, offline=True))
        unless_done.pop_all()
    return Pipeline(online, offline=False), Pipeline(offline, offline=True), pages
