"""The served models as a request sees them. Each helper process has a copy."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from crosslane.engine.interface import Interface, Task
from crosslane.errors import InputError
from crosslane.server.faults import Fault, Refusal
from crosslane.server.settings import Limits


def spellings(names: Iterable[str]) -> dict[str, str]:
    """What each model may be called: its name, and its last part if no other has that."""
    shorts = {name: name.rstrip("/").rpartition("/")[2] for name in names}
    counts = Counter(shorts.values())
    unique = {short: name for name, short in shorts.items() if short and counts[short] == 1}
    return unique | {name: name for name in shorts}


@dataclass
class Catalog:
    models: dict[str, Interface]
    limits: Limits
    auto_truncate: bool
    default: str | None = None  # for every request that names no served model

    def __post_init__(self) -> None:
        self._spellings = spellings(self.models)

    def find(self, name: str | None) -> Interface | None:
        return self.models[self._spellings[name]] if name in self._spellings else None

    def choose(self, name: str | None, task: Task | None) -> Interface:
        """A client that was written for another service names that service's model."""
        if (model := self.find(name) or self.find(self.default)) is None:
            able = [model for model in self.models.values() if task is None or model.can(task)]
            if task == "classify":  # which a reranker can do too, but is seldom meant to
                able = [model for model in able if not model.can("rerank")] or able
            if name and len(able) > 1:
                raise self.unknown(name)
            model = able[0] if able else next(iter(self.models.values()))
        if task is not None:
            try:
                model.require(task)
            except InputError as error:
                raise Refusal(Fault.WRONG_MODEL, str(error)) from None
        return model

    def unknown(self, name: str) -> Refusal:
        served = ", ".join(self.models)
        return Refusal(Fault.NO_MODEL, f"there is no model {name[:100]!r} here; use {served}")
