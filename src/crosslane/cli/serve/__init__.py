"""`crosslane serve`: from flags and variables to the server's settings."""

from typing import Annotated

from typer import Argument, Option

from crosslane.cli import options as o
from crosslane.cli.serve.values import size
from crosslane.engine import configure
from crosslane.server.settings import Limits, Settings, Source


def serve(
    models: Annotated[list[str], Argument(metavar="MODEL...")],
    name: Annotated[list[str] | None, Option()] = None,
    host: str = Settings.host,
    port: Annotated[int, Option("--port", "-p")] = Settings.port,
    api_key: Annotated[str | None, Option(envvar="CROSSLANE_API_KEY")] = None,
    cors_allow_origin: Annotated[list[str] | None, Option()] = None,
    max_body: str = str(Limits.body),
    max_inputs: int = Limits.inputs,
    max_requests: int = Limits.requests,
    max_queue: int = Limits.queue,
    offline_above: str = str(Limits.offline_above),
    auto_truncate: bool = True,
    helpers: int | None = None,
    drain: float = Settings.drain,
    log_requests: bool = True,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    plan: o.Plan = "auto",
    revision: o.Revision = None,
    pooling: str | None = None,
    default_prompt: str | None = None,
    default_prompt_name: str | None = None,
    gpu_memory: o.GpuMemory = None,
    offline_floor: float = 0.1,
    reserve: float | None = None,
) -> None:
    """Serve models over HTTP, to clients of OpenAI, Cohere, Jina and TEI."""
    sources = tuple(
        Source(model, called, revision, pooling, default_prompt, default_prompt_name)
        for model, called in zip(models, name or models, strict=True)
    )
    body, above = size("--max-body", max_body), size("--offline-above", offline_above)
    settings = Settings(
        sources,
        host,
        port,
        api_key,
        tuple(cors_allow_origin or ()),
        Limits(body, max_inputs, max_requests, max_queue, above),
        auto_truncate,
        device,
        precision,
        threads,
        plan,
        helpers,
        drain,
        log_requests,
    )
    configure(gpu_memory=gpu_memory, offline_floor=offline_floor, reserve=reserve)

    from crosslane.server import running

    running.serve(settings)
