"""A model's persistent kernel on a GPU, as launches."""

from functools import cache, cached_property, partial
from typing import Self

import torch
from torch import Tensor

from crosslane.backends.cuda import capabilities
from crosslane.backends.cuda.discovery import open_runtime
from crosslane.backends.cuda.driver import Driver
from crosslane.backends.cuda.kernels.draw import draw, notes_floats
from crosslane.backends.cuda.kernels.launch import Launch, multiprocessors, overlapping
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.own.records import registered
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.cuda.persistent.compiler import cubin
from crosslane.backends.cuda.persistent.phases import Phases, UnsuitedError, Weights
from crosslane.backends.cuda.persistent.resident import Home
from crosslane.backends.cuda.persistent.source import THREADS, Arguments, Source, Workspace
from crosslane.backends.cuda.staging import Bucket
from crosslane.program import Program


class Persistent:
    """Nothing is compiled, and no memory is taken, until a launch is asked for."""

    def __init__(self, source: Source, width: int, device: torch.device) -> None:
        self.source, self._width, self._device = source, width, device

    @classmethod
    def of(cls, program: Program, layout: Layout, weights: Weights, device: torch.device) -> Self:
        """Raises UnsuitedError."""
        if not (most_shared := capabilities.of(device).persistent_shared_bytes):
            raise UnsuitedError("this kind of GPU")
        if not program.paged and any(each.op == "linear" for each in registered.values()):
            raise UnsuitedError("a user's kernel for linear")
        phases = Phases(program, layout, weights).each
        source = Source(phases, layout.dtype, program.paged, most_shared)
        return cls(source, program.output.width, device)

    def blocks(self, bucket: Bucket) -> int:
        """A step needs every SM's bandwidth. A query gains nothing past a strip for each block."""
        every, tiles = multiprocessors(self._device), -(-bucket.tokens // self.source.tile_rows)
        enough = every if isinstance(bucket, StepBucket) else tiles * self.source.narrowest // 8
        return max(tiles, min(every, enough))

    def launches(self, bucket: Bucket, source: Tensor, sink: Tensor) -> list[Launch]:
        """A forward pass, as `Lowered.launches` gives. Raises UnsuitedError."""
        blocks = self.blocks(bucket)
        if not isinstance(bucket, StepBucket):
            return [self._launch(self._workspace.arguments(bucket, (source, sink)), blocks, False)]
        logits, notes = self._for_draws
        fields, token = bucket.fields(source), overlapping.set(False)
        try:
            draws = draw(sink, logits[: bucket.sequences], notes, fields, fields.counts[4:])
        finally:
            overlapping.reset(token)
        arguments = self._workspace.arguments(bucket, (source, logits))
        return [self._launch(arguments, blocks, False), *draws]

    def resident(self, bucket: Bucket, ends: list[tuple[Tensor, Tensor]], home: Home) -> Launch:
        """Every batch is staged for this bucket, in one of the ports whose `ends` these are."""
        arguments = self._workspace.arguments(bucket, *ends)
        arguments.barrier = home.barrier.data_ptr()
        arguments.ring, arguments.wanted_until, arguments.online_launches = home.addresses
        return self._launch(arguments, home.blocks, True)

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace(self.source, self._device)

    @cached_property
    def _for_draws(self) -> tuple[Tensor, Tensor]:
        rows = self.source.most_tokens
        zeros = partial(torch.zeros, dtype=torch.float32, device=self._device)
        return zeros((rows, self._width)), zeros(notes_floats(rows, self._width))

    def _launch(self, arguments: Arguments, blocks: int, resident: bool) -> Launch:
        shared = self.source.shared_bytes
        kernel = _loaded(self.source.text(resident), shared, self._device)
        return lambda: _driver().launch_cooperatively(
            torch.cuda.current_stream().cuda_stream, kernel, blocks, THREADS, shared, arguments
        )


@cache
def _loaded(text: str, shared_bytes: int, device: torch.device) -> int:
    image = cubin(text, torch.cuda.get_device_capability(device))
    return _driver().load_kernel(device.index, image, "persistent", shared_bytes)


def _driver() -> Driver:
    driver = open_runtime()
    assert isinstance(driver, Driver)
    return driver
