"""ResNet, with basic or bottleneck blocks. Each batch norm is folded into its convolution."""

import numpy as np

from crosslane.architectures.configs import ACTIVATIONS
from crosslane.checkpoints import Checkpoint, Settings
from crosslane.program import Activation, Floats, ItemBuilder, Pooling, Value, Window

_EPSILON = 1e-5


class ResNet:
    pool_from = 0

    def __init__(self, checkpoint: Checkpoint, builder: ItemBuilder) -> None:
        self._builder = builder
        self._config = config = checkpoint.config
        kinds = {"basic": False, "bottleneck": True}
        self._has_bottlenecks = config.choice("layer_type", kinds, "bottleneck")
        self._activation = config.choice("hidden_act", ACTIVATIONS, "relu")
        self._widths = _counts(config, "hidden_sizes", [256, 512, 1024, 2048])
        self._depths = _counts(config, "depths", [3, 4, 6, 3])
        if len(self._widths) != len(self._depths):
            raise config.error("hidden_sizes and depths must be equally long; correct them")
        self.weights = checkpoint.read_weights()
        prefixed = "resnet.embedder.embedder.convolution.weight" in self.weights
        self._root = "resnet." if prefixed else ""

    def features(self, pixels: Value, for_classifier: bool) -> tuple[Value, int]:
        config, builder = self._config, self._builder
        width = config.count("embedding_size", 64)
        x = self._conv(pixels, "embedder.embedder", width, 7, 2, self._activation)
        x = builder.window_pool(x, _window(3, 2), Pooling.MAX)
        for stage, (width, depth) in enumerate(zip(self._widths, self._depths, strict=True)):
            halves = stage > 0 or config.get("downsample_in_first_stage", False)
            for index in range(depth):
                name = f"encoder.stages.{stage}.layers.{index}"
                x = self._block(x, name, width, 2 if halves and index == 0 else 1)
        x = builder.window_pool(x, Window(x.grid), Pooling.MEAN)
        return builder.flatten(x, for_head=True), x.width

    def classifier(self, features: Value, labels: int) -> tuple[Floats, Floats]:
        read = self.weights.read
        return read("classifier.1.weight", labels, features.width), read(
            "classifier.1.bias", labels
        )

    def _block(self, x: Value, name: str, width: int, stride: int) -> Value:
        """The activations inside a block are ReLU, whatever hidden_act is."""
        shortcut = x
        if x.width != width or stride != 1:
            shortcut = self._conv(x, f"{name}.shortcut", width, 1, stride, Activation.NONE)
        if not self._has_bottlenecks:
            x = self._conv(x, f"{name}.layer.0", width, 3, stride, Activation.RELU)
            return self._conv(x, f"{name}.layer.1", width, 3, 1, self._activation, shortcut)
        early = stride if self._config.get("downsample_in_bottleneck", False) else 1
        x = self._conv(x, f"{name}.layer.0", width // 4, 1, early, Activation.RELU)
        x = self._conv(x, f"{name}.layer.1", width // 4, 3, stride // early, Activation.RELU)
        return self._conv(x, f"{name}.layer.2", width, 1, 1, self._activation, shortcut)

    def _conv(
        self,
        x: Value,
        name: str,
        width: int,
        size: int,
        stride: int,
        activation: Activation,
        residual: Value | None = None,
    ) -> Value:
        read, name = self.weights.read, self._root + name
        weight = read(f"{name}.convolution.weight", width, x.width, size, size)
        gain, shift, mean, variance = (
            read(f"{name}.normalization.{part}", width)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / np.sqrt(variance + _EPSILON)
        folded = weight.transpose(0, 2, 3, 1) * gain[:, None, None, None], shift - mean * gain
        return self._builder.conv(x, *folded, _window(size, stride), activation, residual=residual)


def _window(size: int, stride: int) -> Window:
    edge = size // 2
    return Window((size, size), (stride, stride), (edge, edge, edge, edge))


def _counts(config: Settings, key: str, default: list[int]) -> list[int]:
    counts = config.get(key, default)
    if not counts or any(type(count) is not int or count < 1 for count in counts):
        raise config.error(f"{key} must be a list of whole numbers from 1; correct it")
    return counts
