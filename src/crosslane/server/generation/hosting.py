"""A served generator on its devices: loading it, warming it up, and its health."""

import time
from contextlib import suppress
from dataclasses import dataclass

from crosslane.checkpoints import Checkpoint
from crosslane.engine.generation.generator import Generator
from crosslane.engine.generation.options import Options
from crosslane.engine.loading import Devices
from crosslane.engine.waiting import blocking
from crosslane.errors import CrosslaneError, DeadlineError, InputError
from crosslane.scheduling.work import NEVER
from crosslane.server.generation.digest import digest_of
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.settings import Settings, Source


@dataclass(eq=False)
class HostedGenerator:
    generator: Generator
    interface: GeneratorInterface
    _steps_seen: int = 0

    @property
    def lane(self) -> str:
        return self.generator.loops.pipelines[0].name

    async def answers(self, patience: float) -> bool:
        """An idle GPU is asked for a step. So is a loop whose last one failed, to clear that."""
        loops = self.generator.loops
        is_idle = self._steps_seen == loops.pipelines[0].steps and not loops.queued_tokens(False)
        try:
            for offline, problem in zip((False, True), loops.problems, strict=True):
                if problem or (is_idle and not offline and self.lane != "cpu"):
                    await _try(self.generator, offline, time.monotonic() + patience)
        except DeadlineError:
            return False
        except CrosslaneError:  # the loop now has the problem
            pass
        finally:
            self._steps_seen = loops.pipelines[0].steps
        return True


def host(source: Source, checkpoint: Checkpoint, settings: Settings) -> HostedGenerator:
    if source.prompt is not None or source.prompt_name is not None:
        raise InputError(f"{source.name} generates text, so it has no default prompt; leave it out")
    devices = Devices(
        settings.device,
        settings.precision,
        settings.threads,
        quantize=settings.quantize,
        cache=settings.cache,
        gpu_layers=settings.gpu_layers,
        shares=settings.shares,
    )
    # Admission counts the waiting tokens itself.
    generator = devices.take_generator(source.name, checkpoint, "auto", 2**40)
    blocking(_try)(generator, True, NEVER)
    blocking(_try)(generator, False, NEVER)
    # The first schema indexes the vocabulary, and holds the GIL for much of that.
    blocking(_try)(generator, False, NEVER, {"type": "object"})
    dialect, precision = generator.dialect, generator.backends[0].precision
    digest = digest_of(checkpoint, dialect, settings.quantize) if settings.data_dir else ""
    sizes = generator.vocabulary, generator.max_length
    return HostedGenerator(
        generator, GeneratorInterface(source.name, precision, dialect, *sizes, digest)
    )


async def _try(
    generator: Generator, offline: bool, deadline: float, schema: dict[str, str] | None = None
) -> None:
    options = Options(max_tokens=1, json_schema=schema)
    with suppress(InputError):  # NaN, or a tokenizer that takes no schema, is for a request to meet
        async for _ in generator.stream([0], options, deadline, offline):
            pass
