"""ModernBERT: a pre-norm encoder with RoPE, in which most layers see only nearby tokens."""

import numpy as np

from crosslane.architectures.configs import ACTIVATIONS, norm_epsilon, slides
from crosslane.architectures.matrices import Padding, rows_of
from crosslane.architectures.rope import Rotation, read_rotation
from crosslane.checkpoints import Checkpoint, Settings
from crosslane.program import Builder, Floats, Pooling, Stored, Value

_POOLINGS = {"cls": Pooling.FIRST, "mean": Pooling.MEAN}


class ModernBert:
    def __init__(self, checkpoint: Checkpoint, builder: Builder) -> None:
        self._builder = builder
        self._config = config = checkpoint.config
        config.expect("is_causal", False)
        config.expect("causal_mask", False)
        self._width = config.count("hidden_size")
        self._heads = config.count("num_attention_heads")
        if self._width % self._heads:
            raise config.error("hidden_size must be a multiple of num_attention_heads; correct it")
        self._head_width = self._width // self._heads
        self._activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
        self._epsilon = norm_epsilon(config, "norm_eps", 1e-5)
        self.weights = checkpoint.read_weights()

    def tokens(self) -> Value:
        config = self._config
        root = "" if "final_norm.weight" in self.weights else "model."
        table = f"{root}embeddings.tok_embeddings.weight"
        x = self._builder.lookup(
            self.weights.matrix(table, config.count("vocab_size"), self._width)
        )
        x = self._norm(x, f"{root}embeddings.norm")
        period = config.count("global_attn_every_n_layers", 3)
        for index in range(config.count("num_hidden_layers")):
            layer = f"{root}layers.{index}."
            y = self._norm(x, f"{layer}attn_norm") if index else x
            x = self._attention(y, x, f"{layer}attn.", slides(config, index, index % period > 0))
            x = self._feed_forward(self._norm(x, f"{layer}mlp_norm"), x, f"{layer}mlp.")
        return self._norm(x, f"{root}final_norm")

    def classifier(self, x: Value, labels: int) -> Value:
        builder, config, read, width = self._builder, self._config, self.weights.read, self._width
        x = builder.pool(x, config.choice("classifier_pooling", _POOLINGS, "cls"))
        bias = self._bias("head.dense", width, "classifier_bias")
        activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
        x = builder.linear(x, read("head.dense.weight", width, width), bias, activation)
        weight, bias = read("classifier.weight", labels, width), read("classifier.bias", labels)
        return builder.linear(self._norm(x, "head.norm"), weight, bias)

    def _attention(self, x: Value, residual: Value, own: str, is_local: bool) -> Value:
        builder, heads, width = self._builder, self._heads, self._width
        matrix, bias = self._affine(f"{own}Wqkv", 3 * width, width, "attention_bias")
        frequencies, magnitude = self._rotation(is_local)
        padding = Padding(self._head_width, parts=2)
        x = builder.linear(x, padding.rows(matrix), padding.last_axis(bias))
        x = builder.rope(x, heads, heads, padding.last_axis(frequencies), magnitude)
        reach = self._config.count("local_attention", 128) // 2 if is_local else None
        x = builder.attention(x, heads, self._head_width**-0.5, behind=reach, ahead=reach)
        matrix, bias = self._affine(f"{own}Wo", width, width, "attention_bias")
        return builder.linear(x, padding.columns(matrix), bias, residual=residual)

    def _feed_forward(self, x: Value, residual: Value, own: str) -> Value:
        linear, inner = self._builder.linear, self._config.count("intermediate_size")
        matrix, bias = self._affine(f"{own}Wi", 2 * inner, self._width, "mlp_bias")
        gate = linear(x, rows_of(matrix, 0, inner), bias[:inner], self._activation)
        x = linear(x, rows_of(matrix, inner, inner), bias[inner:], gate=gate)
        matrix, bias = self._affine(f"{own}Wo", self._width, inner, "mlp_bias")
        return linear(x, matrix, bias, residual=residual)

    def _rotation(self, is_local: bool) -> Rotation:
        config = self._config
        theta = config.get("global_rope_theta", 160_000.0)
        # Transformers 4 gave local layers the global value if theirs was null.
        if is_local and config.values.get("local_rope_theta", ...) is not None:
            theta = config.get("local_rope_theta", 10_000.0)
        kind = "sliding_attention" if is_local else "full_attention"
        stated = config.section("rope_parameters").section(kind).values
        merged = Settings(config.path, {**stated, **config.section("rope_scaling").values})
        return read_rotation(config, merged, theta, self._head_width)

    def _norm(self, x: Value, name: str) -> Value:
        weight = self.weights.read(f"{name}.weight", x.width)
        return self._builder.norm(x, weight, self._bias(name, x.width, "norm_bias"), self._epsilon)

    def _affine(self, name: str, rows: int, width: int, switch: str) -> tuple[Stored, Floats]:
        return self.weights.matrix(f"{name}.weight", rows, width), self._bias(name, rows, switch)

    def _bias(self, name: str, rows: int, switch: str) -> Floats:
        """`switch` is the setting that says whether there is one."""
        if self._config.get(switch, False):
            return self.weights.read(f"{name}.bias", rows)
        return np.zeros(rows, np.float32)
