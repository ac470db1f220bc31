"""The post-norm encoder of BERT and its kin."""

import numpy as np

from crosslane.architectures.configs import ACTIVATIONS
from crosslane.architectures.families import FAMILIES
from crosslane.architectures.matrices import Padding
from crosslane.checkpoints import Checkpoint
from crosslane.program import Activation, Builder, Floats, Pooling, Stored, Value, Weight


class Bert:
    def __init__(self, checkpoint: Checkpoint, builder: Builder, max_length: int) -> None:
        self._builder, self._max_length = builder, max_length
        self._config = config = checkpoint.config
        self._family = family = config.choice("model_type", FAMILIES)
        self._width = config.count(family.width)
        self._inner_width = config.count(family.inner_width)
        self._heads = config.count(family.heads)
        self._activation = config.choice(family.activation, ACTIVATIONS, "gelu")
        self._epsilon = config.get("layer_norm_eps", 1e-12)
        if self._width % self._heads:
            raise config.error(f"{family.width} must be a multiple of {family.heads}; correct it")
        self.weights = checkpoint.read_weights()

    def tokens(self) -> Value:
        family, config = self._family, self._config
        prefixed = f"{family.prefix}embeddings.word_embeddings.weight" in self.weights
        root = family.prefix if prefixed else ""

        def table(name: str, rows: int) -> Floats:
            return self.weights.read(f"{root}{name}.weight", rows, self._width)

        x = self._builder.embed(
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

    def classifier(self, x: Value, labels: int) -> Value:
        family = self._family
        x = self._builder.pool(x, Pooling.FIRST)
        hidden = self._affine(family.head_hidden, x.width, x.width)
        x = self._builder.linear(x, *hidden, family.head_activation)
        return self._builder.linear(x, *self._affine(family.head_out, labels, x.width))

    def _attention(self, x: Value, layer: str, distance_bias: Floats | None) -> Value:
        width, heads = self._width, self._heads
        head_width = width // heads
        padding = Padding(head_width)
        parts = [self._projection(layer + name, width, width) for name in self._family.qkv]
        weight = Stored.stacked(*(padding.rows(matrix) for matrix, _ in parts))
        bias = padding.last_axis(np.concatenate([bias for _, bias in parts]))
        qkv = self._builder.linear(x, _kept(weight), bias)
        x = self._builder.attention(qkv, heads, head_width**-0.5, distance_bias)
        weight, bias = self._projection(layer + self._family.attention_out, width, width)
        return self._builder.linear(x, _kept(padding.columns(weight)), bias)

    def _distance_bias(self, name: str) -> Floats:
        """MPNet learns a bias for each of 16 buckets on either side of a token.

        Distances under 8 have a bucket each. From there a bucket starts each time the distance
        grows by the square root of 2, that is, each time its square doubles.
        """
        self._config.expect("relative_attention_num_buckets", 32)
        table = self.weights.read(f"{name}.weight", 32, self._heads)
        distance = np.arange(1 - self._max_length, self._max_length)  # key - query
        starts = np.concatenate([np.arange(1, 8) ** 2, 64 * 2 ** np.arange(8)])  # squared
        bucket = np.searchsorted(starts, distance**2, side="right") + 16 * (distance > 0)
        return table[bucket].T

    def _linear(
        self, x: Value, name: str, width: int, activation: Activation = Activation.NONE
    ) -> Value:
        weight, bias = self._projection(name, width, x.width)
        return self._builder.linear(x, _kept(weight), bias, activation)

    def _projection(self, name: str, rows: int, width: int) -> tuple[Stored, Floats]:
        """These models are small, so only a quantized matrix is left in its file."""
        matrix = self.weights.matrix(f"{name}.weight", rows, width)
        if not matrix.is_quantized:
            matrix = Stored.of(self.weights.read(f"{name}.weight", rows, width))
        return matrix, self.weights.read(f"{name}.bias", rows)

    def _norm(self, x: Value, name: str, residual: Value | None = None) -> Value:
        return self._builder.norm(x, *self._affine(name, x.width), self._epsilon, residual)

    def _affine(self, name: str, *shape: int) -> tuple[Floats, Floats]:
        read = self.weights.read
        return read(f"{name}.weight", *shape), read(f"{name}.bias", shape[0])


def _kept(matrix: Stored) -> Weight:
    return matrix if matrix.is_quantized else matrix.floats()
