"""Models as both of PyTorch's exporters write them."""

import warnings
from functools import cache

import pytest
import torch
from torch import nn

from tests.graphs.sketch import assert_matches


class Images(nn.Module):
    """A little each of ResNet, EfficientNet, MobileNet, ConvNeXt, DenseNet and LeNet."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2, ceil_mode=True)
        )
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 2, 2, groups=2), nn.BatchNorm2d(8))
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.Hardswish(),
            nn.Conv2d(4, 8, 1), nn.Hardsigmoid(),
        )  # fmt: skip
        self.depthwise = nn.Conv2d(8, 8, 3, padding="same", groups=8)
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.gamma = nn.Parameter(torch.rand(8))
        self.last = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU6(), nn.AvgPool2d(3, 2, 1))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(96, 5), nn.Softmax(1))

    def forward(self, image):
        x = self.stem((image - self.mean) / 0.25)
        x = torch.relu(x + self.block(x))
        x = x * self.excite(x)
        y = self.gamma * self.mix(self.depthwise(x).permute(0, 2, 3, 1))
        x = self.last(torch.cat([x, x + y.permute(0, 3, 1, 2)], 1))
        return self.head(x.view(x.size(0), -1)), x.mean((2, 3))


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(2, 6, 3, padding=1), nn.Mish(), nn.MaxPool1d(2), nn.LeakyReLU(0.1)
        )
        self.each = nn.Sequential(nn.Linear(6, 7), nn.GELU("tanh"))
        self.extra = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Identity())
        self.head = nn.Sequential(nn.Linear(12, 3), nn.LogSoftmax(-1))

    def forward(self, signal, extra):
        positions = self.each(self.front(signal).transpose(1, 2))
        features = torch.cat([positions.mean(1), self.extra(extra)], 1)
        units = nn.functional.normalize(features), positions / positions.norm(dim=-1, keepdim=True)
        return self.head(features), positions, *units


SHAPES = {Images: [(3, 18, 14)], Signals: [(2, 10), (4,)]}
EXPORTS = [(kind, opset) for kind in SHAPES for opset in (11, 17, "dynamo")]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(kind, opset):
        torch.manual_seed(0)
        module, path = kind().eval(), tmp_path_factory.mktemp("export") / "model.onnx"
        for each in module.modules():
            if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm):
                for tensor in each.state_dict().values():
                    tensor.copy_(torch.rand(tensor.shape) + 0.5)
        examples = tuple(torch.randn(2, *shape) for shape in SHAPES[kind])
        names = [f"x{index}" for index in range(len(examples))]
        if opset == "dynamo":
            options = {"dynamo": True, "dynamic_shapes": [{0: "batch"} for _ in names]}
        else:
            axes = {name: {0: "batch"} for name in names}
            options = {"dynamo": False, "opset_version": opset, "dynamic_axes": axes}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, examples, path, input_names=names, verbose=False, **options)
        return path

    return export


@pytest.mark.parametrize(("kind", "opset"), EXPORTS)
def test_an_export_matches_and_is_fused(exported, kind, opset, device):
    ops = assert_matches(exported(kind, opset), device)
    if kind is Images:
        assert ops == [
            *("Feed", "Conv 3x3 + silu", "WindowPool 2x2 max"),
            "Conv 3x3 in 2 groups + residual + relu",
            *("WindowPool 5x4 mean", "Conv 1x1 + hard_swish", "Conv 1x1 + relu6", "Scale"),
            *("Scale + gate", "Conv 3x3 in 8 groups", "Norm", "Linear + gelu", "Linear + residual"),
            *("Join", "Scale + relu6", "WindowPool 3x3 mean", "Flatten", "Linear", "Softmax"),
            *("WindowPool 3x2 mean", "Join"),
        ]
    else:
        assert {"Conv 1x3 + mish", "Linear + gelu_tanh", "Linear + tanh"} <= set(ops)
        assert ops.count("Norm L2") == 2


@pytest.mark.parametrize("kind", SHAPES)
def test_each_precision_is_close(exported, kind, target):
    assert_matches(exported(kind, 17), target.device, target.precision)
