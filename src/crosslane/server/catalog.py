"""The served models as a request sees them. Each helper process has a copy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from crosslane.engine.images.interface import ImageInterface
from crosslane.engine.interface import Interface, Task
from crosslane.errors import InputError
from crosslane.server.faults import Fault, Refusal
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.images import warm as warm_decoders
from crosslane.server.settings import Limits

Encoder = Interface | ImageInterface
Served = Encoder | GeneratorInterface


def spellings(names: Iterable[str]) -> dict[str, str]:
    """What each model may be called: its name, and its last part if no other has that."""
    shorts = {name: name.rstrip("/").rpartition("/")[2] for name in names}
    counts = Counter(shorts.values())
    unique = {short: name for name, short in shorts.items() if short and counts[short] == 1}
    return unique | {name: name for name in shorts}


@dataclass
class Catalog:
    models: dict[str, Served]
    limits: Limits
    auto_truncate: bool
    default: str | None = None  # for every request that names no served model

    def __post_init__(self) -> None:
        self._spellings = spellings(self.models)
        self.encoders = {
            name: each for name, each in self.models.items() if isinstance(each, Encoder)
        }
        self.of_images = {
            name: each for name, each in self.models.items() if isinstance(each, ImageInterface)
        }
        self.generators = {
            name: each for name, each in self.models.items() if isinstance(each, GeneratorInterface)
        }

    def warm(self) -> None:
        for each in self.generators.values():
            each.warm()
        if self.of_images:
            warm_decoders()

    def find(self, name: str | None) -> Served | None:
        return self.models[self._spellings[name]] if name in self._spellings else None

    def choose(self, name: str | None, task: Task, images: bool = False) -> Encoder:
        if (model := self.find(name) or self.find(self.default)) is None:
            able = [model for model in self.encoders.values() if model.can(task)]
            able = [model for model in able if (model.name in self.of_images) == images] or able
            if task == "classify":  # which a reranker can do too, but is seldom meant to
                able = [model for model in able if not model.can("rerank")] or able
            model = self._first(name, able)
        if isinstance(model, GeneratorInterface):
            raise Refusal(
                Fault.WRONG_MODEL,
                f"{model.name} cannot {task}: it generates text; use /v1/chat/completions or "
                "/v1/completions, or another model",
            )
        try:
            model.require(task)
        except InputError as error:
            raise Refusal(Fault.WRONG_MODEL, str(error)) from None
        return model

    def choose_generator(self, name: str | None) -> GeneratorInterface:
        model = self.find(name) or self.find(self.default)
        model = model or self._first(name, [*self.generators.values()])
        if not isinstance(model, GeneratorInterface):
            kind = "scores or classifies" if model.labels else "embeds"
            others = ", ".join(self.generators)
            way_out = f"use {others}" if others else "serve a model that generates"
            raise Refusal(Fault.WRONG_MODEL, f"{model.name} cannot generate: it {kind}; {way_out}")
        return model

    def choose_any(self, name: str | None, for_texts: bool = False) -> Served:
        unfit = self.of_images if for_texts else {}
        able = [model for model in self.models.values() if model.name not in unfit]
        return self.find(name) or self.find(self.default) or self._first(name, able)

    def _first(self, name: str | None, able: Sequence[Served]) -> Served:
        """A client that was written for another service names that service's model."""
        if name and len(able) > 1:
            raise self.unknown(name)
        return able[0] if able else next(iter(self.models.values()))

    def unknown(self, name: str) -> Refusal:
        served = ", ".join(self.models)
        return Refusal(Fault.NO_MODEL, f"there is no model {name[:100]!r} here; use {served}")
