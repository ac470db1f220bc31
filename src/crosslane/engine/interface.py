"""What a model takes and gives, apart from where it runs. A helper process can hold a copy."""

from dataclasses import replace
from hashlib import sha256
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from crosslane.architectures import Signature
from crosslane.checkpoints import Modules
from crosslane.engine import arguments
from crosslane.engine.framing import framed
from crosslane.engine.packing import Packer
from crosslane.engine.scores import sigmoid, softmax
from crosslane.errors import InputError, NumericalError, TextError
from crosslane.program import Floats, Pooling

Task = Literal["embed", "rerank", "classify", "prefilter"]

_SAMPLE = "The Café's 42 lighthouses, understood?"


class Outputs:
    """What a model gives, whether it takes texts or images."""

    name: str
    precision: str
    width: int
    labels: tuple[str, ...]
    has_independent_labels: bool
    _normalize: bool

    def vector_options(self, dimensions: int | None, normalize: bool | None) -> tuple[int, bool]:
        width = self.width
        if dimensions is not None:
            width = arguments.whole_number("dimensions", dimensions, 1, width)
        if normalize is None:
            return width, self._normalize
        return width, arguments.flag("normalize", normalize)

    def probabilities(self, logits: Floats) -> NDArray[np.float64]:
        return sigmoid(logits) if self.has_independent_labels else softmax(logits)

    def not_finite(self, index: int) -> NumericalError:
        way_out = "check its weights" if self.precision == "fp32" else "try the precision fp32"
        return NumericalError(
            index, f"gets NaN or infinity from {self.name} in {self.precision}; {way_out}"
        )


class Interface(Outputs):
    def __init__(self, name: str, precision: str, signature: Signature, modules: Modules) -> None:
        if signature.pair_prompt:  # the default prompt is its instruction, not a query's prefix
            signature = framed(name, signature, modules.default_prompt)
            modules = replace(modules, default_prompt="")
        self.name, self.precision, self.signature = name, precision, signature
        self.packer = packer = Packer(signature.tokenization, signature.position_pad)
        self.labels = signature.labels
        self.has_independent_labels = signature.multi_label or len(self.labels) == 1
        self.width = min(signature.width, modules.max_dimensions or signature.width)
        self.pooling = modules.pooling or (Pooling.MEAN,)
        self.pools_prompt = modules.include_prompt
        # For each name, the prompt's text, and the token that pooling starts at.
        self.prompts = {
            name: (text, 0 if self.pools_prompt else packer.prompt_end(text))
            for name, text in _prompts(modules).items()
        }
        self._normalize = modules.normalize
        # Stored work goes on only with a model that has the same, so it must not change with the
        # device, or from one release to the next.
        ids, pooling = packer.reader.ids([_SAMPLE]), [mode.name for mode in self.pooling]
        rest = ids, pooling, packer.max_length, self.width, self._normalize, [*self.prompts.items()]
        self.digest = sha256(signature.weights_digest + ascii(rest).encode()).hexdigest()[:32]

    def can(self, task: Task) -> bool:
        if self.signature.pair_prompt:
            return task == "rerank"
        if task == "rerank" or (task == "classify" and self.signature.regression):
            return len(self.labels) == 1
        return bool(self.labels) == (task == "classify")

    def require(self, task: Task) -> None:
        if self.can(task):
            return
        if head := self.signature.other_head:
            kind = f"a model for {head}, which is not supported; use its encoder to embed"
        elif self.signature.pair_prompt:
            kind = "a reranker; use it to rerank"
        elif not self.labels:
            kind = "an embedding model; use it to embed"
        elif len(self.labels) == 1:
            kind = "a cross-encoder with one score; use it to rerank or classify"
        elif self.signature.regression:
            raise InputError(
                f"{self.name} cannot {task}: it is a regression model with {len(self.labels)} "
                "outputs, which are not probabilities and are not supported; load another model"
            )
        else:
            kind = f"a classifier with {len(self.labels)} labels; use it to classify"
        raise InputError(f"{self.name} cannot {task}: it is {kind}, or load another model")

    def prompt(self, name: str | None, way_out: str = "") -> tuple[str, int]:
        try:
            return self.prompts[name]
        except (KeyError, TypeError):
            names = ", ".join(filter(None, self.prompts))
            raise InputError(
                f"{self.name} has no prompt named {name!r}; use one of {names}{way_out}"
            ) from None

    def too_long(self, index: int) -> TextError:
        most = self.packer.max_length
        return TextError(
            index, f"has more than the model's {most} tokens; shorten it, or allow truncation"
        )


def _prompts(modules: Modules) -> dict[str | None, str]:
    """Every name that `prompt` takes. sentence-transformers saves an unset prompt as ""."""
    saved = modules.prompts
    document = saved.get("document") or saved.get("passage") or saved.get("corpus") or ""
    named = {"query": "", **saved, "document": document}
    return dict([(None, modules.default_prompt), *named.items()])
