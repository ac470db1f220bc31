"""A decoder on its devices: from token ids to generated text."""

import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import TypeVar

import numpy as np

from crosslane.checkpoints.dialect import Dialect
from crosslane.engine import waiting
from crosslane.engine.deployment import lane_status
from crosslane.engine.feeding import BRIEF
from crosslane.engine.generation.chat import Prompter
from crosslane.engine.generation.grammar import Grammars
from crosslane.engine.generation.loops import Loops
from crosslane.engine.generation.options import Generation, Options
from crosslane.engine.generation.sampling import Sampler
from crosslane.engine.generation.spelling import Speller
from crosslane.engine.generation.work import Completion, Job, Scoring
from crosslane.engine.results import Status
from crosslane.program import Floats, Program

T = TypeVar("T")


class Generator:
    """Any thread or event loop may call it. The ids that it takes come from its `prompter`."""

    def __init__(self, loops: Loops, program: Program, dialect: Dialect) -> None:
        self.loops, self.name, self.dialect = loops, loops.name, dialect
        self.backends = loops.pipelines[0].backends  # the main one first
        self.max_length = min(program.max_length, loops.sequences.longest)
        self.vocabulary, self.is_quantized = program.output.width, program.is_quantized
        self.prompter = Prompter(dialect, self.vocabulary, self.max_length)
        self.speller = Speller(dialect)
        self._grammars = Grammars(dialect, self.vocabulary)

    def __del__(self) -> None:
        self.loops.stop()  # its threads would keep the lanes alive

    async def ids(self, prompt: object, deadline: float, offline: bool) -> list[int]:
        self.loops.admit(offline, deadline)
        if isinstance(prompt, str) and len(prompt) <= BRIEF:
            return self.prompter.ids(prompt)
        return await self._aside(partial(self.prompter.ids, prompt), deadline, offline)

    async def stream(
        self, ids: list[int], options: Options, deadline: float, offline: bool, whole: bool = False
    ) -> AsyncGenerator[Generation]:
        """Each piece is all that has come since the last. With `whole`, there is only one."""
        self.loops.admit(offline, deadline)
        if options.json_schema is None:
            sampler = Sampler(options, ids)
        else:
            sampler = await self._aside(partial(self._constrained, options, ids), deadline, offline)
        if len(ids) == self.max_length:
            yield Generation("", [], "length", len(ids), None if options.logprobs is None else [])
            return
        tools = sampler, self.speller.start(ids, options.stop), self.dialect.stop_ids
        job = Completion(ids, options, self.max_length, tools, deadline, offline, not whole)
        try:
            self.loops.submit(job)
            while True:
                await self._until_settled(job)
                if (piece := job.read()).finish_reason is not None:
                    break
                yield piece
        finally:
            self.loops.leave(job)
        yield piece

    async def logprobs(self, ids: list[int], deadline: float, offline: bool) -> Floats:
        if len(ids) == 1:
            return np.empty(0, np.float32)
        job = Scoring(ids, deadline, offline)
        try:
            self.loops.submit(job)
            await self._until_settled(job)
            return job.read()
        finally:
            self.loops.leave(job)

    def status(self) -> Status:
        loops, (online, offline) = self.loops, self.loops.pipelines
        problem = loops.problems[0] or loops.problems[1]
        lanes = tuple(lane_status(backend, problem) for backend in self.backends)
        steps = {online.name: online.steps} | (
            {offline.name: offline.steps} if offline.steps else {}
        )
        return Status(lanes, steps, loops.queued_tokens(False) + loops.queued_tokens(True))

    def close(self) -> None:
        self.loops.stop()
        for pipeline in reversed(self.loops.pipelines):
            pipeline.close()

    def _constrained(self, options: Options, ids: list[int]) -> Sampler:
        assert options.json_schema is not None
        return Sampler(options, ids, self._grammars.compile(options.json_schema))

    async def _aside(self, work: Callable[[], T], deadline: float, offline: bool) -> T:
        try:
            return await waiting.aside(deadline, work, offline)
        except TimeoutError:
            raise self.loops.late() from None

    async def _until_settled(self, job: Job) -> None:
        while not job.settled:  # it may be woken for a token that it has already read
            if time.monotonic() >= job.deadline:
                raise self.loops.late()
            await waiting.until_settled(job)
            job.on_settled = None
