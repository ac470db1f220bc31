"""`crosslane serve`: from flags and variables to the server's settings."""

import os
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from crosslane.cli import options as o
from crosslane.cli.serve import options as s
from crosslane.cli.serve import values
from crosslane.cli.serve.sources import choose_sources, point_hub
from crosslane.cli.serve.tei import Translation, translate
from crosslane.engine import configure
from crosslane.engine.arguments import byte_count, fraction
from crosslane.errors import InputError
from crosslane.server.settings import Limits, Settings

EPILOG = (
    "The common flags of text-embeddings-inference, such as --model-id and --dtype, work too, and "
    "so do its variables. docs/serving.md lists them."
)


class ServeCommand(TyperCommand):
    """The parser sees only our own flags, so the aliases stay out of the help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.params if isinstance(each, TyperOption))
        valued = {flag for each in options if not each.is_flag for flag in each.opts}
        ctx.obj = translate(args, os.environ, valued)
        return super().parse_args(ctx, ctx.obj.arguments)


def serve(
    context: typer.Context,
    models: s.Models = None,
    names: s.Names = None,
    host: s.Host = Settings.host,
    port: s.Port = str(Settings.port),
    api_key: s.ApiKey = None,
    data_dir: s.DataDir = None,
    cors_allow_origin: s.CorsAllowOrigin = None,
    max_body: s.MaxBody = f"{Limits.body / 2**20:g}MiB",
    max_inputs: s.MaxInputs = str(Limits.inputs),
    max_requests: s.MaxRequests = str(Limits.requests),
    max_queue: s.MaxQueue = str(Limits.queue),
    offline_above: s.OfflineAbove = f"{Limits.offline_above / 2**10:g}KiB",
    auto_truncate: s.AutoTruncate = True,
    helpers: s.Helpers = None,
    stand_by: s.StandBy = None,
    drain: s.Drain = f"{Settings.drain:g}",
    log_requests: s.LogRequests = True,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    plan: o.Plan = "auto",
    quantize: s.Quantize = None,
    cache: s.Cache = None,
    gpu_layers: s.GpuLayers = None,
    shares: s.Shares = None,
    revision: o.Revision = None,
    pooling: s.Pooling = None,
    default_prompt: s.DefaultPrompt = None,
    default_prompt_name: s.DefaultPromptName = None,
    gpu_memory: o.GpuMemory = None,
    offline_floor: s.OfflineFloor = None,
    reserve: s.Reserve = None,
    resident: s.Resident = False,
) -> None:
    """Serve models over HTTP, to clients of OpenAI, Cohere, Jina and TEI."""
    given: Translation = context.obj
    origin = given.origin
    if gpu_layers is not None and shares is not None:
        raise InputError("both --gpu-layers and --shares were given; split the model in one way")
    settings = Settings(
        sources=choose_sources(
            given, models or [], names or [], revision, pooling, default_prompt, default_prompt_name
        ),
        host=values.host(origin("--host"), host),
        port=values.port(origin("--port"), port),
        api_key=None if api_key is None else values.key(origin("--api-key"), api_key),
        data_dir=None if data_dir is None else values.folder("--data-dir", data_dir),
        cors_origins=values.web_origins(origin("--cors-allow-origin"), cors_allow_origin or []),
        limits=Limits(
            body=values.size(origin("--max-body"), max_body, least=1),
            inputs=values.whole(origin("--max-inputs"), max_inputs),
            requests=values.whole(origin("--max-requests"), max_requests),
            queue=values.whole("--max-queue", max_queue),
            offline_above=values.size("--offline-above", offline_above, least=0),
        ),
        auto_truncate=auto_truncate,
        device=device,
        precision=precision,
        threads=threads,
        plan=plan,
        quantize=quantize,
        cache=None if cache is None else byte_count("--cache", cache),
        gpu_layers=None
        if gpu_layers is None
        else values.whole("--gpu-layers", gpu_layers, 0, 2**20),
        shares=None if shares is None else values.shares("--shares", shares, device),
        helpers=None if helpers is None else values.whole("--helpers", helpers, most=256),
        stand_by=None if stand_by is None else values.seconds("--stand-by", stand_by),
        drain=values.seconds("--drain", drain),
        log_requests=log_requests,
        notices=tuple(given.notices),
    )
    _configure(gpu_memory, offline_floor, reserve, resident)
    point_hub(given)

    from crosslane.server.running import serve as run  # too slow for --help

    run(settings)


def _configure(
    memory: str | None, floor: float | None, reserve: float | None, resident: bool
) -> None:
    """They are checked here too, so that an error names the flag."""
    if resident and reserve is None:
        raise InputError("--resident runs on reserved SMs; add --reserve, such as 0.35")
    configure(
        gpu_memory=... if memory is None else byte_count("--gpu-memory", memory),
        offline_floor=... if floor is None else fraction("--offline-floor", floor, 0.01, 1),
        reserve=... if reserve is None else fraction("--reserve", reserve, 0.01, 0.5),
        resident=resident or ...,
    )
