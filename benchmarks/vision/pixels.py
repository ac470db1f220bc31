"""What the peers share: the way from JPEGs to bytes of pixels, by crosslane's own use of Pillow."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.contestants import Call, Setting
from benchmarks.contestants.batching import CPUS, Vectors
from benchmarks.vision.inputs import Decoded
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.images.decoding import decode

Pixels = NDArray[np.uint8]  # [images, height, width, 3]
Infer = Callable[[list[Pixels]], list[Vectors]]  # each batch's unit vectors


class Decoder:
    def __init__(self, folder: Path) -> None:
        self.steps = open_checkpoint(folder, None).read_preprocessing("", 3)
        self.shape = (*self.steps.grid, 3)
        self._threads = ThreadPoolExecutor(CPUS)

    def __call__(self, images: list[bytes]) -> Pixels:
        each = map if len(images) == 1 else self._threads.map
        return np.stack([*each(partial(decode, steps=self.steps), images)]).reshape(-1, *self.shape)

    def bind(self, run: Callable[[Pixels], Vectors], images: list[bytes]) -> Call:
        if isinstance(images[0], Decoded):
            return partial(run, self(images))
        return lambda: run(self(images))

    def setting(self, name: str, infer: Infer, batch: int, streams: bool = False) -> Setting:
        def run(pixels: Pixels) -> Vectors:
            batches = [pixels[at : at + batch] for at in range(0, len(pixels), batch)]
            return np.concatenate(infer(batches))

        return Setting(name, partial(self.bind, run), streams)
