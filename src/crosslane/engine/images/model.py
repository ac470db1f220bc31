"""The Model that `load` gives for a checkpoint that takes images."""

import os
from functools import partial
from typing import Any, NoReturn

import numpy as np

from crosslane.engine import arguments, tracing
from crosslane.engine.arguments import LongText, Priority
from crosslane.engine.calls import Call
from crosslane.engine.deployment import Deployment
from crosslane.engine.images.feeding import feed_images
from crosslane.engine.images.interface import ImageInterface
from crosslane.engine.images.sources import Encoded, Source, Sources
from crosslane.engine.model import Model
from crosslane.engine.results import Usage, add_usage
from crosslane.engine.waiting import blocking, this_thread
from crosslane.errors import InputError
from crosslane.helpers import Shared
from crosslane.program import Floats
from crosslane.program._rows import deliver
from crosslane.scheduling.work import NEVER


class ImageModel(Model):
    """Each image is a path, the bytes of a file, or a PIL image."""

    _interface: ImageInterface  # type: ignore[assignment]

    def __init__(self, deployment: Deployment, interface: ImageInterface) -> None:
        self._deployment, self._interface = deployment, interface
        self._for_helpers = Shared(interface)
        self._closed = False
        from crosslane.engine.images import decoding  # noqa: F401 (or the first call would wait)

    @property
    def max_length(self) -> int:
        """The tokens that each image counts as."""
        return self._interface.max_length

    @property
    def dimensions(self) -> int:
        return self._interface.width

    @property
    def prompts(self) -> dict[str, str]:
        return {}

    async def aembed(
        self,
        images: Sources,
        *,
        prompt: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Floats:
        """Return one float32 vector for each image, as [images, dimensions]."""
        self._require("embed")
        self._refuse(prompt=prompt is not None, prefix=prefix is not None)
        self._refuse(long_text=long_text != "truncate")
        width, normalize = self._interface.vector_options(dimensions, normalize)
        call = self._call(priority, timeout)
        return await self._columns(call, _listed(images), 0, width, normalize, usage)

    async def aclassify(
        self,
        images: Sources,
        *,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> list[dict[str, float]]:
        """Return each image's probability for every label, in the order of `labels`."""
        self._require("classify")
        self._refuse(long_text=long_text != "truncate")
        call, count = self._call(priority, timeout), len(self.labels)
        logits = await self._columns(call, _listed(images), -count, count, False, usage)
        return await self._labelled(call, logits)

    async def aembed_chunks(self, *_: Any, **__: Any) -> NoReturn:
        raise self._interface.cannot("embed_chunks")

    embed = blocking(aembed)  # type: ignore[arg-type]
    classify = blocking(aclassify)  # type: ignore[arg-type]
    embed_chunks = blocking(aembed_chunks)  # type: ignore[arg-type]

    async def _columns(
        self,
        call: Call,
        sources: list[Source],
        first: int,
        count: int,
        normalize: bool,
        usage: Usage | None,
    ) -> Floats:
        """Run the images, and keep `count` columns of each result, from `first` on."""
        arguments.check_usage(usage)
        interface, out, done = self._interface, np.empty((len(sources), count), np.float32), 0

        def receive(rows: Floats) -> None:
            nonlocal done
            kept = np.ascontiguousarray(rows[:, first:])
            if (bad := deliver(kept, out, done, normalize)) is not None:
                raise interface.not_finite(bad, sources[bad])
            done += len(rows)

        # A thread that is decoding cannot leave at a deadline.
        is_free = not (this_thread.blocking and call.deadline < NEVER)
        is_query = len(sources) == 1 and is_free and not call.deployment.is_offline
        if is_query and tracing.current is None:
            receive(await call.ask(await call.aside(partial(interface.pack, sources))))
        else:
            with call:
                await feed_images(call, self._for_helpers, sources, receive)
        add_usage(usage, len(sources) * interface.max_length, 0)
        return out

    def _refuse(self, **given: bool) -> None:
        if option := next(filter(given.get, given), None):
            raise InputError(
                f"{option} is for texts, and {self._interface.name} takes images; leave it out"
            )

    def _generator_for(self, task: str) -> NoReturn:
        raise self._interface.cannot(task)


def _listed(images: Sources) -> list[Source]:
    if isinstance(images, str | os.PathLike | Encoded) or hasattr(images, "getbands"):
        raise InputError("images must be a list; for one image, pass [image]")
    return list(arguments.ordered(images, "images", "paths, bytes or PIL images"))
