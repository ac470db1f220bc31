"""The pre-norm encoder of ViT and DINOv2, whose tokens are an image's patches."""

import numpy as np

from crosslane.architectures.configs import ACTIVATIONS, norm_epsilon
from crosslane.architectures.matrices import Padding
from crosslane.architectures.resampling import bicubic
from crosslane.checkpoints import Checkpoint, Settings
from crosslane.program import (
    Activation,
    Floats,
    Grid,
    ItemBuilder,
    Pooling,
    Stored,
    Value,
    Window,
)


class Vit:
    """An image's tokens are its registers, the class token and its patches, in that order.

    Attention does not heed the order, and this one lets pooling leave the registers out.
    """

    def __init__(self, checkpoint: Checkpoint, builder: ItemBuilder) -> None:
        self._builder = builder
        self._config = config = checkpoint.config
        self._kind = kind = config.require("model_type", str)
        self._is_dino = kind != "vit"
        self._width = config.count("hidden_size", 768)
        self._heads = config.count("num_attention_heads", 12)
        self._activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
        self._epsilon = norm_epsilon(config, "layer_norm_eps", 1e-6 if self._is_dino else 1e-12)
        if self._width % self._heads:
            raise config.error("hidden_size must be a multiple of num_attention_heads; correct it")
        config.expect("head_dim", self._width // self._heads)
        self._padding = Padding(self._width // self._heads)
        self.pool_from = config.get("num_register_tokens", 4) if "registers" in kind else 0
        self.weights = checkpoint.read_weights()
        self._root = f"{kind}." if f"{kind}.embeddings.cls_token" in self.weights else ""

    def features(self, pixels: Value, for_classifier: bool) -> tuple[Value, int]:
        """A row for each image, and how much of it is the embedding."""
        x = self._tokens(pixels)
        norms = ("norm1", "norm2") if self._is_dino else ("layernorm_before", "layernorm_after")
        layers, pool = self._config.count("num_hidden_layers", 12), self._builder.pool
        needs_patches = self._is_dino and for_classifier
        for index in range(layers):
            layer = f"encoder.layer.{index}."
            mixed = self._attention(self._norm(x, layer + norms[0]), layer)
            if index == layers - 1 and not needs_patches:  # nothing reads the other tokens again
                x, mixed = pool(x, Pooling.FIRST), pool(mixed, Pooling.FIRST)
            weight, bias = self._scaled(layer, "attention.output.dense", x.width, "layer_scale1")
            x = self._builder.linear(mixed, self._padding.last_axis(weight), bias, residual=x)
            x = self._mlp(self._norm(x, layer + norms[1]), layer, x)
        x = self._norm(x, "layernorm")
        return pool(x, Pooling.FIRST, Pooling.MEAN) if needs_patches else x, self._width

    def classifier(self, features: Value, labels: int) -> tuple[Floats, Floats]:
        weight = self.weights.read("classifier.weight", labels, features.width)
        if self._is_dino:  # it wants the mean of the patches, and ours has the class token in it
            first, mean = np.split(weight, 2, axis=1)
            weight = np.hstack([first - mean / self._patches, mean * (1 + 1 / self._patches)])
        return weight, self.weights.read("classifier.bias", labels)

    def _tokens(self, pixels: Value) -> Value:
        config, width = self._config, self._width
        patch = _pair(config, "patch_size", 14 if self._kind == "dinov2" else 16)
        image = _pair(config, "image_size", 224)
        if any(patch[axis] > min(image[axis], pixels.grid[axis]) for axis in (0, 1)):
            raise config.error("patch_size is larger than the image; correct it, or the size")
        weight, bias = self._affine(
            "embeddings.patch_embeddings.projection", width, pixels.width, *patch
        )
        x = self._builder.conv(pixels, weight.transpose(0, 2, 3, 1), bias, Window(patch, patch))
        self._patches = x.pixels

        rows, columns = image[0] // patch[0], image[1] // patch[1]
        (positions,) = self._read("embeddings.position_embeddings", 1, 1 + rows * columns, width)
        grid = bicubic(
            positions[1:].reshape(rows, columns, width), x.grid, "registers" in self._kind
        )
        table = [self._read("embeddings.cls_token", 1, 1, width)[0] + positions[:1]]
        if self.pool_from:
            table.insert(0, self._read("embeddings.register_tokens", 1, self.pool_from, width)[0])
        return self._builder.patches(x, np.concatenate([*table, grid.reshape(-1, width)]))

    def _attention(self, x: Value, layer: str) -> Value:
        width, padding = self._width, self._padding
        names = [f"{layer}attention.attention.{name}" for name in ("query", "key", "value")]
        weight = np.concatenate([self._read(f"{name}.weight", width, width) for name in names])
        bias = None
        if self._config.get("qkv_bias", True):
            bias = padding.last_axis(
                np.hstack([self._read(f"{name}.bias", width) for name in names])
            )
        qkv = self._builder.linear(x, padding.rows(Stored.of(weight)).floats(), bias)
        return self._builder.attention(qkv, self._heads, (width // self._heads) ** -0.5)

    def _mlp(self, x: Value, layer: str, residual: Value) -> Value:
        config, linear = self._config, self._builder.linear
        if self._is_dino:
            if not 0 < (ratio := config.get("mlp_ratio", 4.0)) < 1000:
                raise config.error(f"mlp_ratio is {ratio}; set it to a small number, such as 4")
            inner, up, down = int(x.width * ratio), "mlp.fc1", "mlp.fc2"
        else:
            inner = config.count("intermediate_size", 3072)
            up, down = "intermediate.dense", "output.dense"
        if self._is_dino and config.get("use_swiglu_ffn", False):
            inner, down = (int(inner * 2 / 3) + 7) // 8 * 8, "mlp.weights_out"
            weight, bias = self._affine(layer + "mlp.weights_in", 2 * inner, x.width)
            gate = linear(x, weight[inner:], bias[inner:])
            x = linear(x, weight[:inner], bias[:inner], Activation.SILU, gate=gate)
        else:
            x = linear(x, *self._affine(layer + up, inner, x.width), self._activation)
        return linear(x, *self._scaled(layer, down, inner, "layer_scale2"), residual=residual)

    def _scaled(self, layer: str, name: str, inputs: int, scale: str) -> tuple[Floats, Floats]:
        """A branch's last projection, with DINOv2's layer scale folded in."""
        weight, bias = self._affine(layer + name, self._width, inputs)
        if not self._is_dino:
            return weight, bias
        factors = self._read(f"{layer}{scale}.lambda1", self._width)
        return weight * factors[:, None], bias * factors

    def _norm(self, x: Value, name: str) -> Value:
        return self._builder.norm(x, *self._affine(name, x.width), self._epsilon)

    def _affine(self, name: str, *shape: int) -> tuple[Floats, Floats]:
        return self._read(f"{name}.weight", *shape), self._read(f"{name}.bias", shape[0])

    def _read(self, name: str, *shape: int) -> Floats:
        return self.weights.read(self._root + name, *shape)


def _pair(config: Settings, key: str, default: int) -> Grid:
    match config.values.get(key):
        case [int(height), int(width)] if min(height, width) > 0:
            return height, width
    return (side := config.count(key, default)), side
