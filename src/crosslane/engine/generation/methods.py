"""The calls of a Model that generates text."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from crosslane.engine import arguments
from crosslane.engine.arguments import Priority
from crosslane.engine.generation.generator import Generator
from crosslane.engine.generation.options import Generation, Options
from crosslane.engine.results import Usage, add_usage
from crosslane.engine.waiting import blocking, blocking_stream
from crosslane.preemption.guest import is_guest
from crosslane.program import Floats

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Generating(ABC):
    async def agenerate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 64,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Generation:
        """Go on from a text or from token ids, or answer a list of chat messages.

        `max_tokens=None` runs to the end of the context. A `temperature` of 0 is greedy.
        `logprobs` is how many alternatives to give for each token, beside its own.
        """
        generator = self._generator_for("generate")
        drawing = temperature, top_k, top_p, repetition_penalty, presence_penalty, frequency_penalty
        options = Options.checked(max_tokens, *drawing, seed, stop, logprobs, json_schema)
        arguments.check_usage(usage)
        terms = _terms(timeout, priority)
        (whole,) = [each async for each in _pieces(generator, prompt, options, usage, terms, True)]
        return whole

    def astream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 64,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> AsyncGenerator[Generation]:
        """`generate`, in pieces as they come. Only the last has a `finish_reason`.

        It starts when the first is asked for. Closing or dropping it frees its pages.
        """
        generator = self._generator_for("generate")
        drawing = temperature, top_k, top_p, repetition_penalty, presence_penalty, frequency_penalty
        options = Options.checked(max_tokens, *drawing, seed, stop, logprobs, json_schema)
        arguments.check_usage(usage)
        return _pieces(generator, prompt, options, usage, _terms(timeout, priority), False)

    async def alogprobs(
        self,
        text: str | Sequence[int],
        *,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Floats:
        """The log of each token's probability, given those before it: float32 [tokens - 1]."""
        generator, terms = self._generator_for("give logprobs"), _terms(timeout, priority)
        return await generator.logprobs(await generator.ids(text, *terms), *terms)

    generate = blocking(agenerate)
    stream = blocking_stream(astream)
    logprobs = blocking(alogprobs)

    @abstractmethod
    def _generator_for(self, task: str) -> Generator: ...


def _terms(timeout: object, priority: object) -> tuple[float, bool]:
    """The deadline, and whether the call is offline."""
    return arguments.deadline(timeout), arguments.is_offline(priority) or is_guest()


async def _pieces(
    generator: Generator,
    prompt: Prompt,
    options: Options,
    usage: Usage | None,
    terms: tuple[float, bool],
    whole: bool,
) -> AsyncGenerator[Generation]:
    ids = await generator.ids(prompt, *terms)
    tokens = len(ids)
    async with aclosing(generator.stream(ids, options, *terms, whole)) as pieces:
        async for piece in pieces:
            tokens += len(piece.token_ids)
            if piece.finish_reason is not None:
                add_usage(usage, tokens, 0)
            yield piece
