"""The Model that users hold."""

import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from threading import Lock
from typing import Self

import numpy as np

from crosslane.architectures import Signature, build_encoder
from crosslane.backends import Backend, Lane, open_backend
from crosslane.checkpoints import Modules, open_checkpoint
from crosslane.engine import arguments
from crosslane.engine.arguments import LongText
from crosslane.engine.chunking import DEFAULT_OVERLAP, MAX_CHARACTERS, Chunker
from crosslane.engine.feeding import feed
from crosslane.engine.packing import Packed, Packer
from crosslane.engine.results import Chunks, Usage
from crosslane.engine.scores import normalized, sigmoid, softmax
from crosslane.engine.tokenizing import CHARACTERS_PER_TOKEN
from crosslane.errors import CrosslaneError, InputError, NumericalError, TextError
from crosslane.program import Batch, Floats

_USAGE_LOCK = Lock()  # threads, and models, may share one Usage


def load(
    name_or_path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    *,
    revision: str | None = None,
) -> "Model":
    """Load a model from the Hugging Face hub or from a folder.

    `device` is auto, cpu, cuda, cuda:N or reference. `precision` is auto, or one that
    `crosslane devices` lists. `threads` limits the CPU's compute threads. A model that is in the
    cache loads with no network request, unless `revision` names a branch or a tag.
    """
    backend = open_backend(device, precision, threads)
    checkpoint = open_checkpoint(name_or_path, revision)
    program, signature = build_encoder(checkpoint)
    lane = backend.compile(program)
    return Model(os.fspath(name_or_path), backend, lane, signature, checkpoint.modules)


class Model:
    """A model on a device, made by `crosslane.load`. Any number of threads may call it."""

    def __init__(
        self, name: str, backend: Backend, lane: Lane, signature: Signature, modules: Modules
    ) -> None:
        self._name = name
        self._backend = backend
        self._lane = lane
        self._signature = signature
        self._packer = packer = Packer(signature.tokenization, signature.position_pad)
        self._normalize = modules.normalize
        self._width = min(signature.width, modules.max_dimensions or signature.width)
        self._prompts = {
            name: (text, 0 if modules.include_prompt else packer.prompt_end(text))
            for name, text in _prompts(modules).items()
        }
        self._pools_prompt = modules.include_prompt
        self._prefix_end = lru_cache(maxsize=8)(packer.prefix_end)
        self._closed = False

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def precision(self) -> str:
        return self._backend.precision

    @property
    def max_length(self) -> int:
        """The most tokens in one sequence, special tokens and prompt included."""
        return self._packer.max_length

    @property
    def dimensions(self) -> int | None:
        """The width of an embedding, or None if the model is not an embedder."""
        return None if self.labels else self._width

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of the classification head, if the model has one."""
        return self._signature.labels

    @property
    def prompts(self) -> dict[str, str]:
        """The text that each name for `prompt` stands for. It is empty if it adds nothing."""
        return {name: text for name, (text, _) in self._prompts.items() if name is not None}

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
    ) -> Floats:
        """Return one float32 vector for each text, as [texts, dimensions].

        `prompt` is a name: "query", "document", or another that the checkpoint defines.
        `prefix` is a prompt given as its text, in place of a name.
        `dimensions` keeps the start of each vector, before any normalizing. `normalize=None`
        does as the checkpoint says.
        """
        width, normalize = self._vector_options(dimensions, normalize)
        prefix, pool_from = self._prompt(prompt, prefix)
        vectors = self._answer(
            arguments.text_list(texts),
            lambda part: self._packer.pack_texts(part, prefix, pool_from),
            width,
            long_text,
            usage,
            len(prefix),
        )
        return normalized(vectors) if normalize else vectors

    def embed_chunks(
        self,
        texts: Iterable[str],
        *,
        overlap: int = DEFAULT_OVERLAP,
        prompt: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        usage: Usage | None = None,
    ) -> Chunks:
        """Embed the whole of each text, as one or more chunks that share `overlap` tokens."""
        width, normalize = self._vector_options(dimensions, normalize)
        prefix, pool_from = self._prompt(prompt, prefix)
        overlap = arguments.whole_number("overlap", overlap, 0, self.max_length)
        chunker = Chunker(self._packer, prefix, overlap)
        texts = arguments.text_list(texts)
        arguments.check_usage(usage)
        places: list[tuple[int, int, int]] = []

        def pack(part: list[str], first: int) -> Batch:
            rows: list[list[int]] = []
            for index, chunks in enumerate(chunker.split(part), first):
                places.extend((index, *span) for span, _ in chunks)
                rows.extend(row for _, row in chunks)
            return self._packer.pack_ids(rows, pool_from)

        parts = [np.empty((0, width), np.float32)]
        tokens = 0
        for batch in feed(self._lane, texts, pack, len(prefix), MAX_CHARACTERS):
            parts.append(self._lane.run(batch)[:, :width])
            tokens += batch.token_count
        vectors = np.concatenate(parts)
        index, start, end = np.array(places, np.int64).reshape(-1, 3).T.copy()
        if not np.isfinite(vectors).all():
            raise self._not_finite(int(index[_first_bad_row(vectors)]))
        _add_usage(usage, tokens, 0)
        return Chunks(normalized(vectors) if normalize else vectors, index, start, end)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        raw: bool = False,
        *,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
    ) -> Floats:
        """Score each document against the query, in input order: 0 to 1, or logits if `raw`."""
        self._require("rerank", len(self.labels) == 1)
        if not isinstance(query, str):
            raise InputError(f"query must be a string, not {type(query).__name__}")
        raw = arguments.flag("raw", raw)
        query_ids = self._packer.query_ids(self._prompts[None][0] + query)
        logits = self._answer(
            arguments.text_list(documents, "documents"),
            lambda part: self._packer.pack_pairs(query_ids, part),
            1,
            long_text,
            usage,
            len(query),
        )[:, 0]
        return logits if raw else sigmoid(logits).astype(np.float32)

    def classify(
        self, texts: Iterable[str], *, long_text: LongText = "truncate", usage: Usage | None = None
    ) -> list[dict[str, float]]:
        """Return each text's probability for every label, in the order of `labels`."""
        labels = self.labels
        self._require("classify", len(labels) == 1 if self._signature.regression else bool(labels))
        prefix, _ = self._prompts[None]
        logits = self._answer(
            arguments.text_list(texts),
            lambda part: self._packer.pack_texts(part, prefix),
            len(labels),
            long_text,
            usage,
            len(prefix),
        )
        independent = self._signature.multi_label or len(labels) == 1
        rows = sigmoid(logits) if independent else softmax(logits)
        return [dict(zip(labels, row, strict=True)) for row in rows.tolist()]

    def close(self) -> None:
        """Free the weights and the working memory, once the batch in flight is done."""
        self._closed = True
        self._lane.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<crosslane.Model {self._name} on {self.device} in {self.precision}>"

    def _answer(
        self,
        texts: list[str],
        pack: Callable[[list[str]], Packed],
        width: int,
        long_text: str,
        usage: Usage | None,
        extra: int,
    ) -> Floats:
        """Run one sequence for each text, and keep the first `width` values of each result."""
        refuse = arguments.refuses_long_text(long_text)
        arguments.check_usage(usage)
        done = tokens = truncated = 0

        def pack_and_count(part: list[str], _first: int) -> Batch:
            nonlocal truncated
            batch, cut = pack(part)
            if cut and refuse:
                raise self._too_long(cut[0])
            truncated += len(cut)
            return batch

        out = np.empty((len(texts), width), np.float32)
        read = self._packer.max_length * CHARACTERS_PER_TOKEN
        for batch in feed(self._lane, texts, pack_and_count, extra, read):
            rows = self._lane.run(batch)
            if not np.isfinite(rows).all():
                raise self._not_finite(done + _first_bad_row(rows))
            out[done : done + len(rows)] = rows[:, :width]
            done += len(rows)
            tokens += batch.token_count
        _add_usage(usage, tokens, truncated)
        return out

    def _require(self, task: str, able: bool) -> None:
        if self._closed:
            raise CrosslaneError("the model is closed; load it again")
        if able:
            return
        if head := self._signature.other_head:
            kind = f"a model for {head}, which is not supported; use its encoder to embed"
        elif not self.labels:
            kind = "an embedding model; use it to embed"
        elif len(self.labels) == 1:
            kind = "a cross-encoder with one score; use it to rerank or classify"
        elif self._signature.regression:
            raise InputError(
                f"{self._name} cannot {task}: it is a regression model with {len(self.labels)} "
                "outputs, which are not probabilities and are not supported; load another model"
            )
        else:
            kind = f"a classifier with {len(self.labels)} labels; use it to classify"
        raise InputError(f"{self._name} cannot {task}: it is {kind}, or load another model")

    def _vector_options(self, dimensions: int | None, normalize: bool | None) -> tuple[int, bool]:
        self._require("embed", not self._signature.labels)
        width = self._width
        if dimensions is not None:
            width = arguments.whole_number("dimensions", dimensions, 1, width)
        return width, self._normalize if normalize is None else arguments.flag(
            "normalize", normalize
        )

    def _prompt(self, name: str | None, prefix: str | None) -> tuple[str, int]:
        """The prompt's text, and the token that pooling starts at."""
        if prefix is not None:
            if name is not None:
                raise InputError("both prompt and prefix were given; leave one out")
            if not isinstance(prefix, str):
                raise InputError(f"prefix must be a string, not {type(prefix).__name__}")
            end = self._prefix_end(prefix)
            return prefix, 0 if self._pools_prompt else end
        try:
            return self._prompts[name]
        except (KeyError, TypeError):
            names = ", ".join(filter(None, self._prompts))
            raise InputError(
                f"{self._name} has no prompt named {name!r}; use one of {names}, "
                "or give the prompt's text as a prefix"
            ) from None

    def _too_long(self, index: int) -> TextError:
        return TextError(
            index,
            f"has more than the model's {self.max_length} tokens; shorten it, or allow truncation",
        )

    def _not_finite(self, index: int) -> NumericalError:
        way_out = "check its weights" if self.precision == "fp32" else "try the precision fp32"
        return NumericalError(
            index, f"gets NaN or infinity from {self._name} in {self.precision}; {way_out}"
        )


def _prompts(modules: Modules) -> dict[str | None, str]:
    """Every name that `prompt` takes. sentence-transformers saves an unset prompt as ""."""
    saved = modules.prompts
    document = saved.get("document") or saved.get("passage") or saved.get("corpus") or ""
    named = {"query": "", **saved, "document": document}
    return dict([(None, modules.default_prompt), *named.items()])


def _add_usage(usage: Usage | None, tokens: int, truncated: int) -> None:
    if usage is not None:
        with _USAGE_LOCK:
            usage.tokens += tokens
            usage.truncated += truncated


def _first_bad_row(rows: Floats) -> int:
    return int(np.isfinite(rows).all(axis=1).argmin())
