"""The post-norm encoder of BERT and its kin, with an embedding or a classification head."""

from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from crosslane.architectures.families import FAMILIES, Family
from crosslane.architectures.quantizing import quantized
from crosslane.checkpoints import Checkpoint, Modules, Settings, Tokenization, Weights
from crosslane.errors import CheckpointError
from crosslane.program import (
    HEAD_MULTIPLE,
    Activation,
    Builder,
    Floats,
    Format,
    Pooling,
    Program,
    Value,
)

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}

# The heads that are not run, by how their architectures' names end.
_OTHER_HEADS = {
    "ForTokenClassification": "token classification",
    "ForQuestionAnswering": "question answering",
    "ForMultipleChoice": "multiple choice",
}


@dataclass(frozen=True)
class Signature:
    """What a Program takes and gives: all that the engine must know once it is compiled."""

    tokenization: Tokenization  # its length and token types are within the Program's tables
    # If set, positions count from this id + 1, and a pad token in a text has this position.
    position_pad: int | None
    vocabulary: int  # how many token ids there are
    width: int  # of a row of the result
    token_width: int  # of a token's row, before pooling
    labels: tuple[str, ...]  # empty for an embedder
    multi_label: bool
    regression: bool  # the head gives quantities, not the logits of classes
    other_head: str | None  # what the checkpoint's head is for, if it is one that is not run
    weights_digest: bytes


def build_encoder(
    checkpoint: Checkpoint, quantize: Format | None = None
) -> tuple[Program, Signature]:
    config, modules = checkpoint.config, checkpoint.modules
    family = config.choice("model_type", FAMILIES)
    config.expect("position_embedding_type", "absolute")
    config.expect("is_decoder", False)
    if "AutoModel" in config.section("auto_map").values:
        raise config.error(
            "auto_map says that the model is defined by its own code, which is never run; "
            f"use a plain model of type {', '.join(FAMILIES)}"
        )
    position_pad = config.get("pad_token_id", 1) if family.positions_follow_pad else None
    if position_pad is not None and position_pad < 0:
        raise config.error(f"pad_token_id is {position_pad}; set it to the pad token's id")
    labels = _labels(config) if is_classifier(checkpoint) else ()
    tokenization = _fit_tokenization(checkpoint, family, position_pad)

    encoder = _Encoder(checkpoint, family, tokenization.max_length)
    x = encoder.body()
    out = encoder.classifier(x, len(labels)) if labels else encoder.embedder(x, modules)
    problem = config.get("problem_type", "")
    others = (task for ending, task in _OTHER_HEADS.items() if _has_head(config, ending))
    signature = Signature(
        tokenization,
        position_pad,
        config.count("vocab_size"),
        out.width,
        x.width,
        labels,
        multi_label=problem == "multi_label_classification",
        regression=problem == "regression",
        other_head=None if modules.pooling or labels else next(others, None),
        weights_digest=sha256(b"".join(each.checksums() for each in encoder.sources)).digest(),
    )
    return quantized(encoder.builder.build(), quantize, checkpoint.folder.name), signature


def is_classifier(checkpoint: Checkpoint) -> bool:
    has_head = _has_head(checkpoint.config, "ForSequenceClassification")
    return has_head and not checkpoint.modules.pooling


def _has_head(config: Settings, ending: str) -> bool:
    return any(str(name).endswith(ending) for name in config.get("architectures", list[object]()))


def _labels(config: Settings) -> tuple[str, ...]:
    names = config.section("id2label")
    if not names.values:
        return tuple(f"LABEL_{index}" for index in range(config.count("num_labels", 2)))
    labels = tuple(str(names.values.get(str(index), "")) for index in range(len(names.values)))
    if "" in labels or len(set(labels)) < len(labels):
        raise config.error("id2label must give each id from 0 up a name of its own; correct it")
    return labels


def _fit_tokenization(
    checkpoint: Checkpoint, family: Family, position_pad: int | None
) -> Tokenization:
    config, stated = checkpoint.config, checkpoint.read_tokenizer()
    first_position = 0 if position_pad is None else position_pad + 1
    max_length = min(
        stated.max_length, config.count("max_position_embeddings", 512) - first_position
    )
    template = stated.template
    if max_length < len(template.before + template.between + template.after) + 2:
        raise CheckpointError(
            f"{checkpoint.folder.name} allows {max_length} tokens, which leaves no room for text; "
            "correct max_seq_length, model_max_length or max_position_embeddings"
        )
    if family.token_types is None or config.count("type_vocab_size", 2) == 1:
        template = replace(template, second_type=0)
    return replace(stated, template=template, max_length=max_length)


class _Encoder:
    def __init__(self, checkpoint: Checkpoint, family: Family, max_length: int) -> None:
        self.builder = Builder(max_length)
        self._max_length = max_length
        self._family = family
        self._config = config = checkpoint.config
        self._width = config.count(family.width)
        self._inner_width = config.count(family.inner_width)
        self._heads = config.count(family.heads)
        self._activation = config.choice(family.activation, _ACTIVATIONS, "gelu")
        self._epsilon = config.get("layer_norm_eps", 1e-12)
        if self._width % self._heads:
            raise config.error(f"{family.width} must be a multiple of {family.heads}; correct it")
        self._weights = checkpoint.read_weights()
        self.sources = [self._weights]

    def body(self) -> Value:
        family, config = self._family, self._config
        prefixed = f"{family.prefix}embeddings.word_embeddings.weight" in self._weights
        root = family.prefix if prefixed else ""

        def table(name: str, rows: int) -> Floats:
            return self._weights.read(f"{root}{name}.weight", rows, self._width)

        x = self.builder.embed(
            table("embeddings.word_embeddings", config.count("vocab_size")),
            table("embeddings.position_embeddings", config.count("max_position_embeddings", 512)),
            table(family.token_types, config.count("type_vocab_size", 2))
            if family.token_types
            else None,
        )
        x = self._norm(x, f"{root}embeddings.LayerNorm")
        bias = (
            self._distance_bias(root + family.distance_buckets) if family.distance_buckets else None
        )
        for index in range(config.count(family.layers)):
            layer = f"{root}{family.layer}.{index}."
            x = self._norm(self._attention(x, layer, bias), layer + family.attention_norm, x)
            inner = self._linear(x, layer + family.up, self._inner_width, self._activation)
            y = self._linear(inner, layer + family.down, self._width)
            x = self._norm(y, layer + family.output_norm, x)
        return x

    def embedder(self, x: Value, modules: Modules) -> Value:
        x = self.builder.pool(x, *(modules.pooling or (Pooling.MEAN,)))
        for dense in modules.dense:
            self.sources.append(weights := Weights(dense.folder))
            weight = weights.read("linear.weight", dense.width, x.width)
            bias = weights.read("linear.bias", dense.width) if dense.bias else None
            x = self.builder.linear(x, weight, bias, dense.activation)
        return x

    def classifier(self, x: Value, labels: int) -> Value:
        family = self._family
        x = self.builder.pool(x, Pooling.FIRST)
        x = self._linear(x, family.head_hidden, self._width, family.head_activation)
        return self._linear(x, family.head_out, labels)

    def _attention(self, x: Value, layer: str, distance_bias: Floats | None) -> Value:
        width, heads = self._width, self._heads
        head_width = width // heads
        parts = [self._affine(layer + name, width, width) for name in self._family.qkv]
        weight, bias = (np.concatenate(tensors) for tensors in zip(*parts, strict=True))
        qkv = self.builder.linear(x, _pad_heads(weight, head_width), _pad_heads(bias, head_width))
        x = self.builder.attention(qkv, heads, head_width**-0.5, distance_bias)
        weight, bias = self._affine(layer + self._family.attention_out, width, width)
        return self.builder.linear(x, _pad_heads(weight.T, head_width).T, bias)

    def _distance_bias(self, name: str) -> Floats:
        """MPNet learns a bias for each of 16 buckets on either side of a token.

        Distances under 8 have a bucket each. From there a bucket starts each time the distance
        grows by the square root of 2, that is, each time its square doubles.
        """
        self._config.expect("relative_attention_num_buckets", 32)
        table = self._weights.read(f"{name}.weight", 32, self._heads)
        distance = np.arange(1 - self._max_length, self._max_length)  # key - query
        starts = np.concatenate([np.arange(1, 8) ** 2, 64 * 2 ** np.arange(8)])  # squared
        bucket = np.searchsorted(starts, distance**2, side="right") + 16 * (distance > 0)
        return table[bucket].T

    def _linear(
        self, x: Value, name: str, width: int, activation: Activation = Activation.NONE
    ) -> Value:
        return self.builder.linear(x, *self._affine(name, width, x.width), activation)

    def _norm(self, x: Value, name: str, residual: Value | None = None) -> Value:
        return self.builder.norm(x, *self._affine(name, x.width), self._epsilon, residual)

    def _affine(self, name: str, *shape: int) -> tuple[Floats, Floats]:
        read = self._weights.read
        return read(f"{name}.weight", *shape), read(f"{name}.bias", shape[0])


def _pad_heads(rows: Floats, head_width: int) -> Floats:
    """Follow each head's rows with zeros up to a whole tile. They add nothing to any product."""
    padding = -head_width % HEAD_MULTIPLE
    if not padding:
        return rows
    by_head = rows.reshape(len(rows) // head_width, head_width, -1)
    return np.pad(by_head, ((0, 0), (0, padding), (0, 0))).reshape(-1, *rows.shape[1:])
