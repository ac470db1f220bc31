"""The served models on their devices: loading them, running jobs, and their health."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from crosslane.architectures import build_encoder, generates, is_classifier, takes_images
from crosslane.checkpoints import Checkpoint, open_checkpoint
from crosslane.engine.calls import Call, run_batch
from crosslane.engine.deployment import Deployment
from crosslane.engine.images.interface import ImageInterface
from crosslane.engine.loading import Devices
from crosslane.engine.token_lanes import TokenLanes
from crosslane.engine.waiting import aside
from crosslane.errors import DeadlineError, DeviceError, InputError
from crosslane.program import Batch, Floats, Pooling
from crosslane.scheduling.work import NEVER
from crosslane.server.catalog import Encoder
from crosslane.server.generation.hosting import HostedGenerator, host
from crosslane.server.job import Job
from crosslane.server.record import Record
from crosslane.server.settings import Settings, Source

_POOLINGS = {"cls": Pooling.FIRST, "mean": Pooling.MEAN, "last-token": Pooling.LAST}
_SLICES = 16  # of a full batch. A large online request runs one at a time.
_TURNS = 2  # slices in flight, of all requests: one to compute while the other comes or goes
_AT_ONCE = 2  # offline batches that are submitted in one turn of the event loop
_PROBE_EVERY, _PROBE_PATIENCE = 1.0, 5.0  # seconds


@dataclass(frozen=True)
class Hosted:
    deployment: Deployment
    interface: Encoder
    token_lanes: TokenLanes  # compiled at their first use, which a model of images never has
    slice_tokens: int
    probe: Batch


class Fleet:
    def __init__(self, settings: Settings) -> None:
        every = {source.name: _load(source, settings) for source in settings.sources}
        self.interfaces = {name: each.interface for name, each in every.items()}
        self.models = {name: each for name, each in every.items() if isinstance(each, Hosted)}
        self.generators = {
            name: each for name, each in every.items() if isinstance(each, HostedGenerator)
        }
        self.deployed = {
            name: each.deployment if isinstance(each, Hosted) else each.generator
            for name, each in every.items()
        }
        _refuse_unused(settings, bool(self.models), bool(self.generators))
        self._turns = asyncio.Semaphore(_TURNS)
        self._probing = asyncio.Lock()
        self._probed_at = -NEVER
        self._silent: str | None = None

    def batch_tokens(self, name: str) -> int:
        if name in self.models:
            return self.models[name].deployment.max_tokens
        return self.generators[name].generator.loops.pipelines[0].budget.tokens

    async def run(
        self, job: Job, record: Record, advance: Callable[[int], None], is_alone: bool
    ) -> list[Floats]:
        """The rows of each part of its batch. `advance` is told of the tokens as they are done."""
        hosted, batch = self.models[job.model], job.batch
        assert batch is not None
        call = Call(hosted.deployment.at(job.offline))
        limits = hosted.slice_tokens, call.deployment.max_sequences
        parts = []
        if job.by_token:
            for part in batch.parts(*limits):
                parts.append(await self._by_token(hosted, part, job.offline, record))
                advance(part.token_count)
            return parts
        if job.offline:
            parts = await _run_offline(call, batch, advance)
        elif batch.token_count <= limits[0] and batch.sequence_count <= limits[1]:
            parts = [await call.ask(batch, is_alone)]
            advance(batch.token_count)
        else:
            with call:
                for part in batch.parts(*limits):
                    async with self._turns:
                        call.submit([part], is_all=False)  # so it is never run on the event loop
                        parts.append(await call.collect())
                    advance(part.token_count)
        _note(call, record)
        return parts

    async def run_offline(self, record: Record, batch: Batch) -> list[Floats]:
        call = Call(self.models[record.model].deployment.at(offline=True))
        parts = await _run_offline(call, batch, lambda _: None)
        _note(call, record)
        return parts

    async def problem(self) -> str | None:
        """Why a device is out of use. One that has had no work is asked for some."""
        async with self._probing:
            if time.monotonic() > self._probed_at + _PROBE_EVERY:
                self._silent = await self._probe()
                self._probed_at = time.monotonic()
        deployments = (m.deployment.at(o) for m in self.models.values() for o in (False, True))
        faults = (plan.fault for each in deployments for plan in each.every_plan)
        failures = (p for each in self.generators.values() for p in each.generator.loops.problems)
        return next(filter(None, chain(faults, failures)), self._silent)

    async def _by_token(self, hosted: Hosted, part: Batch, offline: bool, record: Record) -> Floats:
        work, began = partial(hosted.token_lanes.run, part, offline), time.monotonic()
        if offline:
            rows = await aside(NEVER, work, offline)
        else:
            async with self._turns:
                rows = await aside(NEVER, work, offline)
        record.lane = hosted.deployment.backends[0].device
        record.computing += time.monotonic() - began
        return rows

    async def _probe(self) -> str | None:
        for hosted in self.models.values():
            for plan in hosted.deployment.plans:
                now = time.monotonic()
                if plan.name != "cpu" and not plan.fault and now > plan.last_ended + _PROBE_EVERY:
                    try:
                        call = Call(hosted.deployment, now + _PROBE_PATIENCE, [plan])
                        await call.ask(hosted.probe)
                    except DeadlineError:
                        return f"{plan.name} has not answered for {_PROBE_PATIENCE:.0f} seconds"
                    except DeviceError:  # the plan now has the fault
                        pass
        for each in self.generators.values():
            if not await each.answers(_PROBE_PATIENCE):
                return f"{each.lane} has not answered for {_PROBE_PATIENCE:.0f} seconds"
        return None


def _note(call: Call, record: Record) -> None:
    assert call.plan is not None
    record.lane = call.plan.name.removesuffix(" offline")
    record.computing += call.computed


async def _run_offline(call: Call, batch: Batch, advance: Callable[[int], None]) -> list[Floats]:
    cuts = batch.parts(call.deployment.max_tokens, call.deployment.max_sequences)
    parts = []
    with call:
        while some := list(islice(cuts, _AT_ONCE)):
            call.submit(some, is_all=False)
            await asyncio.sleep(0)
        while call.pending:
            tokens = call.pending[0].batch.token_count
            parts.append(await call.collect())
            advance(tokens)
    return parts


def _load(source: Source, settings: Settings) -> Hosted | HostedGenerator:
    devices = Devices(settings.device, settings.precision, settings.threads)
    checkpoint = _open(source)
    has_images = takes_images(checkpoint)
    if not has_images and generates(checkpoint):
        return host(source, checkpoint, settings)
    # Admission counts the waiting tokens itself, with those that the engine has yet to be given.
    take = devices.take_images if has_images else devices.take
    deployment, interface = take(source.name, checkpoint, settings.plan, 2**40)
    if isinstance(interface, ImageInterface):
        query = probe = interface.blank()
    else:
        query, probe = interface.packer.pack_texts(["Warming up."]).batch, Batch.of([[0]])
    for offline in (True, False):
        run_batch(deployment.at(offline), query)
    tokens = max(deployment.max_tokens // _SLICES, probe.token_count)
    lanes = TokenLanes(deployment.backends[0], lambda: build_encoder(checkpoint)[0], tokens)
    return Hosted(deployment, interface, lanes, tokens, probe)


def _refuse_unused(settings: Settings, has_encoder: bool, has_generator: bool) -> None:
    if settings.plan != "auto" and not has_encoder:
        raise InputError(
            "--plan is not for models that generate text; use --device, --gpu-layers or --shares"
        )
    for_generators = {
        "--quantize": settings.quantize,
        "--cache": settings.cache,
        "--gpu-layers": settings.gpu_layers,
        "--shares": settings.shares,
    }
    for flag, value in for_generators.items():
        if value is not None and not has_generator:
            raise InputError(
                f"{flag} is for models that generate text, and none does; leave it out"
            )


def _open(source: Source) -> Checkpoint:
    checkpoint = open_checkpoint(source.location, source.revision)
    if takes_images(checkpoint):
        if (source.pooling, source.prompt, source.prompt_name) != (None, None, None):
            raise InputError(f"{source.name} takes images, so leave out --pooling and any prompt")
        return checkpoint
    modules = checkpoint.modules
    if source.pooling:
        if is_classifier(checkpoint):
            raise InputError(f"{source.name} is a classifier, so leave --pooling out")
        modules.pooling = (_POOLINGS[source.pooling],)
    if source.prompt_name is not None:
        if source.prompt_name not in modules.prompts:
            names = ", ".join(modules.prompts) or "none"
            raise InputError(
                f"{source.name} has no prompt named {source.prompt_name!r} (it has {names}); "
                "give the text with --default-prompt"
            )
        modules.default_prompt = modules.prompts[source.prompt_name]
    elif source.prompt is not None:
        modules.default_prompt = source.prompt
    return checkpoint
