"""The Model that `load` gives for a decoder that generates text."""

from typing import NoReturn

from crosslane.engine.generation.generator import Generator
from crosslane.engine.model import Model
from crosslane.engine.results import Status
from crosslane.errors import InputError


class GeneratingModel(Model):
    """It has a Generator in place of an encoder's Deployment and Interface."""

    _generator: Generator

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    @property
    def device(self) -> str:
        return self._generator.backends[0].device

    @property
    def precision(self) -> str:
        return self._generator.backends[0].precision

    @property
    def max_length(self) -> int:
        return self._generator.max_length

    @property
    def dimensions(self) -> None:
        return None

    @property
    def labels(self) -> tuple[str, ...]:
        return ()

    @property
    def prompts(self) -> dict[str, str]:
        return {}

    def status(self) -> Status:
        return self._generator.status()

    def close(self) -> None:
        self._generator.close()

    def __repr__(self) -> str:
        generator = self._generator
        devices = generator.loops.pipelines[0].name
        return f"<crosslane.Model {generator.name} on {devices} in {self.precision}>"

    def _require(self, task: str) -> NoReturn:
        self._generator.loops.require_open()
        raise InputError(
            f"{self._generator.name} cannot {task}: it is a text generator; use it to generate, "
            "or load another model"
        )

    def _generator_for(self, task: str) -> Generator:
        self._generator.loops.require_open()
        return self._generator
