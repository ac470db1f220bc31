"""What text-embeddings-inference says of itself at /info."""

from typing import Any, TypedDict

from crosslane import __version__
from crosslane.engine.images.interface import ImageInterface
from crosslane.engine.interface import Interface
from crosslane.jobs.remote.particulars import Particulars
from crosslane.program import Pooling
from crosslane.server.catalog import Served
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.intake import most_images
from crosslane.server.settings import Settings, Source

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_POOLINGS = {Pooling.FIRST: "cls", Pooling.LAST: "last_token"}


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    served_model_name: str
    model_type: dict[str, Any]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: None
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    sha: None
    docker_label: None
    crosslane: Particulars


def info(model: Served, settings: Settings, batch_tokens: int, helpers: int) -> Info:
    source = next(source for source in settings.sources if source.name == model.name)
    max_length = model.packer.max_length if isinstance(model, Interface) else model.max_length
    most = settings.limits.inputs
    if isinstance(model, ImageInterface):
        most = min(most, most_images(model))
    return Info(
        model_id=source.location,
        model_sha=source.revision,
        model_dtype=_DTYPES.get(model.precision, model.precision),
        served_model_name=model.name,
        model_type=_kind(model),
        max_concurrent_requests=settings.limits.requests,
        max_input_length=max_length,
        max_batch_tokens=batch_tokens,
        max_batch_requests=None,
        max_client_batch_size=most,
        auto_truncate=settings.auto_truncate,
        tokenization_workers=helpers,
        version=__version__,
        sha=None,
        docker_label=None,
        crosslane=_particulars(model, source, settings),
    )


def _particulars(model: Served, source: Source, settings: Settings) -> Particulars:
    width, normalize = (
        (0, False) if isinstance(model, GeneratorInterface) else model.vector_options(None, None)
    )
    if not isinstance(model, Interface):
        return Particulars(
            digest=model.digest,
            precision=model.precision,
            dimensions=width,
            normalize=normalize,
            prompts={},
            default_prompt="",
            pools_prompt=False,
            empty_text_ids=[],
            max_body_bytes=settings.limits.body,
            overrides=[],
            input="image" if isinstance(model, ImageInterface) else "text",
        )
    flags = {
        "--pooling": source.pooling,
        "--default-prompt": source.prompt,
        "--default-prompt-name": source.prompt_name,
    }
    return Particulars(
        digest=model.digest,
        precision=model.precision,
        dimensions=width,
        normalize=normalize,
        prompts={name: text for name, (text, _) in model.prompts.items() if name is not None},
        default_prompt=model.prompts[None][0],
        pools_prompt=model.pools_prompt,
        empty_text_ids=[*model.packer.template.before, *model.packer.template.after],
        max_body_bytes=settings.limits.body,
        overrides=[flag for flag, value in flags.items() if value is not None],
    )


def _kind(model: Served) -> dict[str, Any]:
    if isinstance(model, GeneratorInterface):
        return {"generator": {"vocabulary": model.vocabulary}}
    if not model.labels:
        if isinstance(model, ImageInterface):
            return {"embedding": {"pooling": "image"}}
        modes = (_POOLINGS.get(mode, mode.name.lower()) for mode in model.pooling)
        return {"embedding": {"pooling": "+".join(modes)}}
    labels = {
        "id2label": {str(index): label for index, label in enumerate(model.labels)},
        "label2id": {label: index for index, label in enumerate(model.labels)},
    }
    return {"reranker" if model.can("rerank") else "classifier": labels}
