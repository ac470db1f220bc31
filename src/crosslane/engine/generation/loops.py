"""The threads of a decoder: for each priority, a loop that plans a step, runs it and samples.

Only the two loops touch the policy and its lock. A caller leaves a note in a queue, which is safe
from a finalizer and under Ctrl-C.
"""

import atexit
import os
import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock, Thread
from weakref import WeakSet

from crosslane.engine import courtesy
from crosslane.engine.dispatch import log
from crosslane.engine.generation.pipeline import Partners, Pipeline
from crosslane.engine.generation.work import Job
from crosslane.errors import CrosslaneError, DeadlineError, DeviceError, OverloadError
from crosslane.program import Floats, Step, Stretch
from crosslane.scheduling.sequences import Sequences

_CLOSED = "the model is closed; load it again"
_EXIT_PATIENCE = 5.0  # seconds


class _Loop:
    def __init__(self, pipeline: Pipeline, offline: bool) -> None:
        self.pipeline, self.offline = pipeline, offline
        # A job is here once when it comes, and again if its caller leaves. None only wakes it.
        self.notes: SimpleQueue[Job | None] = SimpleQueue()
        self.jobs: set[Job] = set()  # whose callers are still there
        self.queued: dict[Job, int] = {}  # the tokens of those that have had no step yet
        self.staffed = Lock()  # which its thread holds
        self.sampling = Lock()


class Loops:
    """The threads start with the first job, and last until `stop`."""

    def __init__(
        self, name: str, online: Pipeline, offline: Pipeline, pages: int, max_queue: int
    ) -> None:
        self.name, self.pipelines, self.max_queue = name, (online, offline), max_queue
        self.problems: list[str | None] = [None, None]  # why each one's last step failed
        self._pages = pages
        self._stopped: str | None = None  # why
        self._begin()
        _everyone.add(self)

    def _begin(self) -> None:
        online, offline = self.pipelines
        self.sequences = Sequences[Job](self._pages, online.budget, offline.budget)
        self._loops = _Loop(online, offline=False), _Loop(offline, offline=True)
        self._lock = Lock()

    def queued_tokens(self, offline: bool) -> int:
        return sum(self._loops[offline].queued.values())

    def require_open(self) -> None:
        if self._stopped is not None:
            raise CrosslaneError(self._stopped)

    def admit(self, offline: bool, deadline: float) -> None:
        self.require_open()
        if (tokens := self.queued_tokens(offline)) >= self.max_queue:
            raise OverloadError(
                f"{self.name} is overloaded: {tokens:,} tokens are waiting, and max_queue is "
                f"{self.max_queue:,}; try again later, or make fewer calls at once"
            )
        if time.monotonic() >= deadline:
            raise self.late()

    def submit(self, job: Job) -> None:
        """The caller must then call `leave`, however this ends."""
        self.admit(job.offline, job.deadline)
        loop = self._loops[job.offline]
        loop.jobs.add(job)
        loop.queued[job] = len(job.ids)
        self.require_open()  # `close` may have missed it
        loop.notes.put(job)
        if not loop.staffed.locked():
            name = f"crosslane {loop.pipeline.name}"
            Thread(target=self._serve, args=(loop,), name=name, daemon=True).start()

    def leave(self, job: Job) -> None:
        loop = self._loops[job.offline]
        if not job.over:
            job.over = True
            loop.notes.put(job)
        loop.queued.pop(job, None)
        loop.jobs.discard(job)

    def late(self) -> DeadlineError:
        return DeadlineError(
            f"{self.name} did not answer within the timeout; allow more time, or ask it for less"
        )

    def stop(self, why: str = _CLOSED) -> None:
        """Fail every job, and let the threads end. A finalizer may call this."""
        self._stopped = self._stopped or why
        for loop in self._loops:
            for job in loop.jobs.copy():
                job.fail(CrosslaneError(why))
            loop.notes.put(None)

    def after_fork(self) -> None:
        """The child has neither thread, and cannot tell which pages they had finished writing."""
        for loop in self._loops:
            for job in loop.jobs:
                job.on_settled = None
                job.fail(CrosslaneError("this generation began before a fork; start it again"))
        self._begin()

    def at_exit(self) -> None:
        """Python ends a daemon thread by unwinding it, which crashes in the grammar's library.

        The callers that are left are daemon threads too, so they are not woken to be told.
        """
        if any(loop.jobs for loop in self._loops):
            self._stopped = self._stopped or "the interpreter is exiting"
        for loop in self._loops:
            if loop.sampling.acquire(timeout=_EXIT_PATIENCE):
                loop.sampling.release()

    def _serve(self, loop: _Loop) -> None:
        if not loop.staffed.acquire(blocking=False):  # two callers each started a thread
            return
        try:
            with loop.pipeline.staffed() as partners:
                while self._stopped is None:
                    self._read(loop, loop.notes.get())
                    if loop.offline:
                        self._work_courteously(loop, partners)
                    else:
                        self._work(loop, partners, None)
        except Exception as error:  # such as no memory. Nobody may be left waiting.
            log.exception("%s has stopped", self.name)
            self.problems[loop.offline] = why = f"{self.name} stopped on {error!r}; load it again"
            self.stop(why)

    def _work_courteously(self, loop: _Loop, partners: Partners) -> None:
        """Sampling takes the GIL and a core, so it waits at the cpu's gate as the kernels do."""
        gate = loop.pipeline.cpu_gate
        courtesy.begin(loop)
        try:
            self._work(loop, partners, None if gate is None else gate.pass_)
        finally:
            courtesy.end(loop)

    def _work(self, loop: _Loop, partners: Partners, pause: Callable[[], None] | None) -> None:
        """Step until nothing can run."""
        step: dict[Job, Stretch] = {}
        failed = False
        while self._stopped is None:
            while not loop.notes.empty():
                self._read(loop, loop.notes.get())
            if not (step := self._next(loop, step, failed)):
                return
            if loop.queued:
                for job in step:
                    loop.queued.pop(job, None)
            try:
                batch = Step.through(list(step.values()))
                if loop.pipeline.draws:
                    batch.draws = [job.draw() for job, s in step.items() for _ in range(s.picked)]
                logits = loop.pipeline.run(batch, partners)
            except Exception as error:
                failed = True
                self._fail(loop, step, error)
            else:
                failed, self.problems[loop.offline] = False, None
                with loop.sampling:
                    if self._stopped is None:
                        self._deliver(step, batch, logits, pause)

    def _read(self, loop: _Loop, job: Job | None) -> None:
        if job is None:
            return
        with self._lock:
            if job.over:
                self.sequences.drop(job)
                return
            try:
                self.sequences.add(job)
            except CrosslaneError as error:
                job.fail(error)

    def _next(self, loop: _Loop, last: dict[Job, Stretch], failed: bool) -> dict[Job, Stretch]:
        sequences, offline = self.sequences, loop.offline
        with self._lock:
            sequences.finish(offline, failed)
            for job in last:
                if job.over:
                    sequences.drop(job)
            step = sequences.plan(offline)
            if sequences.stirred:
                sequences.stirred = False
                if sequences.has_work(not offline):
                    self._loops[not offline].notes.put(None)
        return step

    def _deliver(
        self,
        step: dict[Job, Stretch],
        batch: Step,
        logits: Floats,
        pause: Callable[[], None] | None,
    ) -> None:
        rows, tokens, now = iter(logits), iter(batch.drawn), time.monotonic()
        draws = iter(batch.draws)
        for job, stretch in step.items():
            if now > job.deadline:  # the reader of a stream may not be there to notice
                job.fail(self.late())
            for _ in range(stretch.picked):
                result = next(rows) if next(draws, None) is None else next(tokens)
                try:
                    if pause is not None:
                        pause()
                    if job.over:
                        continue
                    if isinstance(result, int):
                        job.take_drawn(result)
                    else:
                        job.take(result)
                except Exception as error:
                    job.fail(error)

    def _fail(self, loop: _Loop, step: dict[Job, Stretch], cause: Exception) -> None:
        if self._stopped is not None:
            return
        is_ours = isinstance(cause, CrosslaneError)
        problem = str(cause) if is_ours else f"{loop.pipeline.name} failed: {cause!r}"
        self.problems[loop.offline] = problem
        for job in step:
            error = DeviceError(problem)  # each caller adds its own traceback
            error.__cause__ = cause
            job.fail(error)


_everyone: WeakSet[Loops] = WeakSet()


def _after_fork() -> None:
    for loops in list(_everyone):
        loops.after_fork()


def _at_exit() -> None:
    for loops in list(_everyone):
        loops.at_exit()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
