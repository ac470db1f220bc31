"""The checkpoints and the images, all of them seeded."""

import io
import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.contestants.exports import convert
from benchmarks.models import Checkpoint, cached
from benchmarks.workloads import CHECKED_TEXTS, Kind, Workload

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CROPPED = _IMAGENET | {"image_processor_type": "ConvNextImageProcessor", "size": 224}
_SQUASHED = {"image_processor_type": "ViTImageProcessor", "size": 224}
_TOY_VIT = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
# The type, how it differs from Transformers' default of that type, and the preprocessing.
MODELS = {
    "resnet-50": ("resnet", {}, _CROPPED),
    "vit-base": ("vit", {}, _SQUASHED),
    "toy-resnet": ("resnet", {"hidden_sizes": [64], "depths": [1]}, _CROPPED | {"size": 32}),
    "toy-vit": ("vit", _TOY_VIT | {"intermediate_size": 64}, _SQUASHED | {"size": 32}),
}


class Decoded(bytes):
    """A JPEG that is to be decoded, resized and cropped before the clock starts."""


def find_checkpoint(name: str, cache: Path) -> Checkpoint:
    folder = cached(cache / name / "checkpoint", lambda draft: convert(__name__, name, draft))
    return Checkpoint(folder, "random weights, with no classifier", cache / name)


def workload(batch: int, decoded: bool) -> Workload:
    """Its "tokens" are images."""
    images = [
        (Decoded if decoded else bytes)(_jpeg(n)) for n in range(max(2 * batch, CHECKED_TEXTS))
    ]
    calls = [images[at : at + batch] for at in range(0, len(images) - batch + 1, batch)]
    if batch == 1:
        return Workload(Kind.QUERY, calls, 1)
    return Workload(Kind.BULK, calls, batch, trial=images[: min(batch, 32)])


@cache
def _jpeg(seed: int) -> bytes:
    """Blobs and grain, in the commonest size of ImageNet's photographs."""
    random = np.random.default_rng(seed)
    blobs = Image.fromarray(random.integers(0, 256, (2 + seed % 7, 2 + seed % 5, 3), np.uint8))
    pixels = np.asarray(blobs.resize((500, 375), Image.Resampling.BICUBIC), np.int16)
    pixels = pixels + random.integers(-20, 21, (375, 500, 1), np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=90
    )
    return file.getvalue()


def _write(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModel

    from benchmarks.vision.pytorch import stock_inputs

    kind, changes, preprocessing = MODELS[name]
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **changes)).requires_grad_(False)
    if kind == "resnet":  # with real statistics and weak branches, it stays within fp16's range
        for path, module in model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(0.2 if path.endswith("layer.2.normalization") else 1)
                module.bias.fill_(0.5)
        model.train()(stock_inputs(folder, list(map(_jpeg, range(8)))))
    model.save_pretrained(folder)


if __name__ == "__main__":
    _write(sys.argv[1], Path(sys.argv[2]))
