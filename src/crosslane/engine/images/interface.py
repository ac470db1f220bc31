"""What an image model takes and gives, apart from where it runs. A helper process can hold one."""

from collections.abc import Sequence
from dataclasses import astuple
from hashlib import sha256
from importlib.util import find_spec

import numpy as np

from crosslane.architectures import ImageSignature
from crosslane.engine.images.sources import Encoded, Item, Source, name_of
from crosslane.engine.interface import Outputs, Task
from crosslane.errors import CheckpointError, ImageError, InputError, NumericalImageError
from crosslane.program import Batch, Floats


def require_pillow(name: str) -> None:
    if find_spec("PIL") is None:
        raise CheckpointError(
            f"{name} takes images, which need Pillow; run: pip install '.[vision]'"
        )


class ImageInterface(Outputs):
    """A lane's row for an image starts with its embedding, and ends with a logit for each label."""

    pooling = ()
    _normalize = False

    def __init__(self, name: str, precision: str, signature: ImageSignature) -> None:
        self.name, self.precision, self.signature = name, precision, signature
        self.labels, self.width = signature.labels, signature.width
        self.has_independent_labels = signature.multi_label or len(self.labels) == 1
        self.max_length = signature.tokens
        steps = signature.preprocessing
        self.grid = steps.grid
        self.item_size = self.grid[0] * self.grid[1] * steps.channels
        # As for texts, it must not change with the device, or from one release to the next.
        rest = ascii(astuple(steps)).encode()
        self.digest = sha256(signature.weights_digest + rest).hexdigest()[:32]

    def can(self, task: Task) -> bool:
        if task == "classify":
            return len(self.labels) == 1 if self.signature.regression else bool(self.labels)
        return task == "embed"

    def require(self, task: Task) -> None:
        if not self.can(task):
            raise self.cannot(task)

    def cannot(self, task: str) -> InputError:
        kind, uses = "an image model", "embed or classify" if self.can("classify") else "embed"
        if task == "classify":
            kind += " whose outputs are not probabilities" if self.labels else " with no classifier"
        return InputError(
            f"{self.name} cannot {task}: it is {kind}; use it to {uses} images, or load another "
            "model"
        )

    def item(self, source: Source, index: int = 0) -> Item:
        """A string is a path, so it must never come from a client of the server."""
        from crosslane.engine.images.decoding import Unusable, decode  # imports Pillow

        try:
            return decode(source, self.signature.preprocessing)
        except Unusable as error:
            raise ImageError(index, str(error), name_of(source)) from None

    def pixel_count(self, encoded: Encoded) -> int:
        """From its header. It is 0 for an image that `item` will refuse at once."""
        from crosslane.engine.images.decoding import pixel_count

        return pixel_count(encoded)

    def items(self, sources: Sequence[Source], first: int = 0) -> Item:
        """[sources, item_size]. An error's index counts from `first`."""
        if len(sources) == 1:
            return self.item(sources[0], first)[None].copy()  # which may be written, as lanes ask
        items = np.empty((len(sources), self.item_size), np.uint8)
        for at, source in enumerate(sources):
            items[at] = self.item(source, first + at)
        return items

    def batch(self, items: Item) -> Batch:
        batch = Batch.of_items(items, self.max_length)
        batch.pool_from = self.signature.pool_from
        return batch

    def pack(self, sources: Sequence[Source]) -> Batch:
        return self.batch(self.items(sources))

    def blank(self) -> Batch:
        """One black image, for warming a lane or probing it."""
        return self.batch(np.zeros((1, self.item_size), np.uint8))

    def logits(self, rows: Floats) -> Floats:
        return np.ascontiguousarray(rows[:, -len(self.labels) :])

    def not_finite(self, index: int, source: object = None) -> NumericalImageError:
        return NumericalImageError(index, super().not_finite(index).reason, name_of(source))
