"""What a job asks of a model, for each block of texts."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from crosslane.engine import DEFAULT_OVERLAP, LongText, Model, Usage
from crosslane.jobs.results import Results


class Task(Protocol):
    def __call__(self, model: Model, texts: list[str], usage: Usage) -> Results: ...


@dataclass(frozen=True)
class Embed:
    prompt: str | None = None
    prefix: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    long_text: LongText = "truncate"

    def __call__(self, model: Model, texts: list[str], usage: Usage) -> Results:
        vectors = model.embed(
            texts,
            prompt=self.prompt,
            prefix=self.prefix,
            dimensions=self.dimensions,
            normalize=self.normalize,
            long_text=self.long_text,
            usage=usage,
        )
        return Results("embedding", vectors, np.arange(len(texts)))


@dataclass(frozen=True)
class EmbedChunks:
    prompt: str | None = None
    prefix: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    overlap: int = DEFAULT_OVERLAP

    def __call__(self, model: Model, texts: list[str], usage: Usage) -> Results:
        chunks = model.embed_chunks(
            texts,
            overlap=self.overlap,
            prompt=self.prompt,
            prefix=self.prefix,
            dimensions=self.dimensions,
            normalize=self.normalize,
            usage=usage,
        )
        spans = {"start": chunks.start, "end": chunks.end}
        return Results("embedding", chunks.vectors, chunks.index, spans)


@dataclass(frozen=True)
class Rerank:
    query: str
    raw: bool = False
    long_text: LongText = "truncate"

    def __call__(self, model: Model, texts: list[str], usage: Usage) -> Results:
        scores = model.rerank(self.query, texts, self.raw, long_text=self.long_text, usage=usage)
        return Results("score", scores, np.arange(len(texts)))


@dataclass(frozen=True)
class Classify:
    long_text: LongText = "truncate"

    def __call__(self, model: Model, texts: list[str], usage: Usage) -> Results:
        answers = model.classify(texts, long_text=self.long_text, usage=usage)
        rows = [[answer[label] for label in model.labels] for answer in answers]
        values = np.array(rows, np.float32).reshape(len(texts), len(model.labels))
        return Results("probabilities", values, np.arange(len(texts)), labels=model.labels)
