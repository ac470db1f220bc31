"""From a parsed request to a job: its model, its priority, and its packed tokens or pixels.

Nothing here, or in `apis`, touches a device. So it can run on the event loop or in a helper.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from crosslane.engine.images.interface import ImageInterface
from crosslane.engine.interface import Interface, Task
from crosslane.engine.packing import Packed, Row, cut
from crosslane.errors import InputError, TextError
from crosslane.program import Batch
from crosslane.server import images
from crosslane.server.catalog import Catalog, Encoder
from crosslane.server.faults import Fault, Refusal
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.generation.order import Order
from crosslane.server.images import Content, Item
from crosslane.server.job import Answer, Ending, Job, Render
from crosslane.server.settings import Limits

MAX_TOKENS = 2**22  # in one request
MAX_NUMBERS = 2**25  # in one reply
SCORING_ALLOWANCE = 32  # a rerank is offline by default only at this many times the size
# A photo's bytes say little of its work, so a request of images has a size of another kind.
IMAGE_SIZE, IMAGE_ALLOWANCE = 2**11, 512

Inputs = str | list[str | int | list[int]]  # a text, its ids, or a list of either
Contents = str | Content | list[str | int | list[int] | Content]


class Routed(Struct, kw_only=True):
    model: str | None = None
    priority: int | None = None
    service_tier: str | None = None


class Truncating(Routed, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["right", "left", "Right", "Left"] | None = None

    @property
    def keeps_end(self) -> bool:
        return self.truncation_direction in ("left", "Left")


class Envelope(NamedTuple):
    """What is known of a request before it is parsed."""

    model: str | None  # that its URL names
    offline_url: bool
    size: int
    full: tuple[tuple[str, bool], ...]  # the queues with no room, by model and whether offline
    guess: bool | None = None  # whether it was taken for offline, if that has to be right
    may_decode: bool = True  # images. Not at a desk that short queries wait for.


class Misjudged(Exception):
    """The request's priority is not the one that was guessed."""


class NeedsDecoding(Exception):
    """The request has images, which may take long however few its bytes."""

    def __init__(self, offline: bool) -> None:
        super().__init__(offline)
        self.offline = offline


def is_offline_by_default(limits: Limits, offline_url: bool, size: int, scores: bool) -> bool:
    return offline_url or size > limits.offline_above * (SCORING_ALLOWANCE if scores else 1)


def size_of_images(size: int, count: int) -> int:
    """What a body of `size` bytes counts as, for its priority."""
    return max(count * IMAGE_SIZE, size // IMAGE_ALLOWANCE)


def queue_is_full(model: str, offline: bool) -> Refusal:
    kind = "offline" if offline else "online"
    return Refusal(Fault.FULL, f"the {kind} queue of {model} is full; try again later")


class Intake:
    """Call `open`, then one of the methods that pack, and then `job`."""

    _model: Encoder
    is_file = False  # the body was an image's own bytes

    def __init__(self, catalog: Catalog, envelope: Envelope) -> None:
        self.catalog, self.envelope = catalog, envelope
        self._offline = False
        self._inputs = self._characters = self._truncated = self._first = 0

    @property
    def has_images(self) -> bool:
        return isinstance(self._model, ImageInterface)

    @property
    def model(self) -> Interface:
        """For what only a model of texts can do."""
        return of_texts(self._model)

    def open(
        self,
        request: Routed,
        task: Task,
        scores: bool = False,
        items: Sequence[object] = (),
        prefers_images: bool = False,
    ) -> Encoder:
        """`items` are the inputs, on a route where they may be images."""
        prefers_images = prefers_images or self.is_file or any(map(images.is_marked, items[:1]))
        name = self.envelope.model or request.model
        self._model = model = self.catalog.choose(name, task, prefers_images)
        if self.is_file and not self.has_images:
            raise images.not_for_texts(model.name, 0)
        if self.has_images:
            size = size_of_images(self.envelope.size, len(items))
            self.envelope = self.envelope._replace(size=size)
            self._first = model.width if task == "classify" else 0  # logits follow the embedding
        # One image is a short query, whatever its bytes, and those have a queue of their own.
        is_short = self.has_images and len(items) == 1
        full = tuple(queue for queue in self.envelope.full if queue[1] or not is_short)
        self._place(request, model.name, scores, full)
        return model

    def open_generator(self, request: Routed) -> GeneratorInterface:
        model = self.catalog.choose_generator(self.envelope.model or request.model)
        self._place(request, model.name, True, self.envelope.full)
        return model

    def open_tokenizer(self, request: Routed) -> Interface | GeneratorInterface:
        model = self.catalog.choose_any(self.envelope.model or request.model, for_texts=True)
        self._place(request, model.name, False, ())
        return model if isinstance(model, GeneratorInterface) else of_texts(model)

    def _place(
        self, request: Routed, model: str, scores: bool, full: tuple[tuple[str, bool], ...]
    ) -> None:
        _, offline_url, size, _, guess, _ = self.envelope
        if request.priority is not None:
            self._offline = request.priority > 0
        else:
            by_default = is_offline_by_default(self.catalog.limits, offline_url, size, scores)
            self._offline = by_default or request.service_tier == "flex"
        if guess not in (None, self._offline):
            raise Misjudged
        if (model, self._offline) in full:
            raise queue_is_full(model, self._offline)

    def count(self, inputs: int, characters: int = 0) -> None:
        self._inputs, self._characters = inputs, characters
        if not inputs:
            raise Refusal(Fault.EMPTY, "the list of inputs is empty; send at least one")
        if inputs > (most := self.catalog.limits.inputs):
            raise too_large(inputs, most, "inputs")

    def inputs(
        self, items: Sequence[Item], options: Truncating, prompt_name: str | None = None
    ) -> Batch:
        """Images or texts, whichever the model takes."""
        if not isinstance(model := self._model, ImageInterface):
            return self.texts(items, options, prompt_name)
        if prompt_name is not None:
            raise InputError(f"{model.name} takes images, which have no prompt; leave it out")
        self.count(len(items))
        if len(items) > (most := most_images(model)):
            raise too_large(len(items), most, "images")
        if not self.envelope.may_decode:
            raise NeedsDecoding(self._offline)
        files = images.as_files(model.name, items)
        if (pixels := sum(map(model.pixel_count, files))) > images.MAX_PIXELS:
            raise too_large(pixels, images.MAX_PIXELS, "pixels")
        return model.pack(files)

    def texts(
        self, given: Sequence[Item], options: Truncating, prompt_name: str | None = None
    ) -> Batch:
        name, packer = self.model.name, self.model.packer
        items = [images.as_text(name, index, item) for index, item in enumerate(given)]
        texts = [item for item in items if isinstance(item, str)]
        self.count(len(items), sum(map(len, texts)))
        if not all(items):
            raise _empty(next(index for index, item in enumerate(items) if not item))
        prompt, pool_from = self.model.prompt(prompt_name)
        if len(texts) == len(items) and not options.keeps_end:
            return self._checked(packer.pack_texts(texts, prompt, pool_from), options)
        spelled = [prompt + item if isinstance(item, str) else prompt for item in items]
        rows: list[Row] = []
        for index, ids in enumerate(packer.read(spelled, options.keeps_end)):
            if not isinstance(item := items[index], str):
                ids = ids + self._own_ids(index, item)
            rows.append((ids, None))
        return self._checked(packer.pack_rows(rows, options.keeps_end, pool_from), options)

    def pairs(self, pairs: Sequence[Sequence[str]], options: Truncating) -> Batch:
        """Each is one text or two."""
        self.count(len(pairs), sum(len(text) for pair in pairs for text in pair))
        for index, pair in enumerate(pairs):
            if not any(pair):
                raise _empty(index)
        packer, (prompt, _) = self.model.packer, self.model.prompt(None)
        rows = packer.read_rows(
            [[prompt + pair[0], *pair[1:]] for pair in pairs], options.keeps_end
        )
        return self._checked(packer.pack_rows(rows, options.keeps_end), options)

    def against(
        self, query: str, documents: list[str], options: Truncating, each: int | None = None
    ) -> Batch:
        """The query with each document, which is first cut to `each` tokens."""
        self.count(len(documents), len(query) * len(documents) + sum(map(len, documents)))
        if not query and "" in documents:
            raise _empty(documents.index(""))
        packer = self.model.packer
        ids = packer.query_ids(self.model.prompt(None)[0] + query)
        if (least := len(documents) * min(len(ids), packer.room // 2)) > MAX_TOKENS:
            raise too_large(least, MAX_TOKENS, "tokens")
        keep_end = options.keeps_end
        if each is None and not keep_end:
            return self._checked(packer.pack_pairs(documents, ids), options)
        found = packer.read(documents, keep_end, len(ids))
        rows = [(ids, row if each is None else cut(row, each, keep_end)) for row in found]
        return self._checked(packer.pack_rows(rows, keep_end), options)

    def job(
        self,
        batch: Batch,
        render: Render,
        width: int,
        normalize: bool = False,
        by_token: bool = False,
    ) -> Job:
        numbers = width * (batch.token_count if by_token else batch.sequence_count)
        if numbers > MAX_NUMBERS:
            raise too_large(numbers, MAX_NUMBERS, "numbers in its reply")
        name, counts = self._model.name, (self._inputs, self._characters, self._truncated)
        ending = Ending(
            name, width, normalize, render, batch.offsets if by_token else None, self._first
        )
        return Job(name, self._offline, *counts, batch, by_token, numbers, ending)

    def answered(self, model: str, reply: bytes) -> Job:
        counts = self._inputs, self._characters, 0
        return Job(model, self._offline, *counts, None, False, 0, Answer(reply))

    def ordered(self, model: str, order: Order, finish: Callable[..., bytes]) -> Job:
        counts = self._inputs, self._characters, 0
        return Job(model, self._offline, *counts, None, False, 0, finish, order)

    def _own_ids(self, index: int, ids: list[int]) -> list[int]:
        """Without the special tokens around them, if they came with those."""
        check_ids(index, ids, self.model.signature.vocabulary)
        before, after = self.model.packer.template.before, self.model.packer.template.after
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        return ids[: -len(after)] if after and ids[-len(after) :] == after else ids

    def _checked(self, packed: Packed, options: Truncating) -> Batch:
        batch, truncated = packed
        if truncated and not (
            self.catalog.auto_truncate if options.truncate is None else options.truncate
        ):
            raise self.model.too_long(truncated[0])
        if batch.token_count > MAX_TOKENS:
            raise too_large(batch.token_count, MAX_TOKENS, "tokens")
        self._truncated = len(truncated)
        return batch


def most_images(model: ImageInterface) -> int:
    """In one request."""
    return min(images.MAX_BYTES // model.item_size, MAX_TOKENS // model.max_length)


def of_texts(model: Encoder) -> Interface:
    if isinstance(model, ImageInterface):
        raise Refusal(
            Fault.WRONG_MODEL,
            f"{model.name} takes images, and this route is for tokens; use a model of texts",
        )
    return model


def too_large(count: int, most: int, what: str) -> Refusal:
    return Refusal(
        Fault.SIZE, f"this request has {count:,} {what}, and the limit is {most:,}; split it"
    )


def check_ids(index: int, ids: list[int], vocabulary: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise TextError(
            index,
            f"has a token id outside the model's 0 to {vocabulary - 1}; send text, or ids from "
            "this model's tokenizer",
        )


def as_items(inputs: Inputs | Contents) -> Sequence[Item]:
    if isinstance(inputs, str | Content):
        return [inputs]
    if not (ids := [item for item in inputs if isinstance(item, int)]):
        return inputs  # type: ignore[return-value]
    if len(ids) < len(inputs):
        raise InputError("the inputs mix bare token ids with texts or lists; make each a list")
    return [ids]


def _empty(index: int) -> Refusal:
    return Refusal(Fault.EMPTY, f"text {index} is empty; leave it out")
