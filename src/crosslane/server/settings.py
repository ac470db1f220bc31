"""All that a server is told. This imports nothing heavy, so that the command's help can use it."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """A model to serve."""

    location: str  # a hub name, a folder or a GGUF file
    name: str  # what clients call it
    revision: str | None = None
    pooling: str | None = None  # cls, mean or last-token, in place of the checkpoint's
    prompt: str | None = None  # put before each text, in place of the checkpoint's default
    prompt_name: str | None = None  # the same, by the checkpoint's name for it


@dataclass(frozen=True)
class Limits:
    body: int = 2**25  # bytes
    inputs: int = 2**14  # in one request
    requests: int = 1024  # that are in progress, at each priority
    queue: int = 2**22  # tokens that are waiting, for each model at each priority
    offline_above: int = 2**14  # bytes of a body


@dataclass(frozen=True)
class Settings:
    sources: tuple[Source, ...]
    host: str = "127.0.0.1"
    port: int = 3000  # 0 takes any that is free
    api_key: str | None = field(default=None, repr=False)
    data_dir: Path | None = None  # for files and batches
    cors_origins: tuple[str, ...] = ()
    limits: Limits = Limits()
    auto_truncate: bool = True
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    plan: str = "auto"
    # These four are for the generators, as in `crosslane.load`.
    quantize: str | None = None
    cache: int | None = None
    gpu_layers: int | None = None
    shares: tuple[float, ...] | None = None
    helpers: int | None = None  # for offline requests. Online ones get half as many.
    stand_by: float | None = None  # seconds for which the event loop polls between queries
    drain: float = 30.0  # seconds that requests get to finish, after SIGTERM
    log_requests: bool = True
    notices: tuple[str, ...] = ()  # for the log, such as of a flag that has no effect here
