"""Models that give one row for each image: its embedding, and then any logits."""

from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from crosslane.architectures.configs import has_head, read_labels, refuse_own_code, refuse_quantized
from crosslane.architectures.families import IMAGE_PROCESSORS
from crosslane.architectures.resnet import ResNet
from crosslane.architectures.vit import Vit
from crosslane.checkpoints import Checkpoint, Preprocessing
from crosslane.program import ItemBuilder, Program


@dataclass(frozen=True)
class ImageSignature:
    preprocessing: Preprocessing
    tokens: int  # that an image counts as
    pool_from: int  # for its batches
    width: int  # of the embedding
    labels: tuple[str, ...]  # empty if there is no classifier
    multi_label: bool
    regression: bool
    weights_digest: bytes


def takes_images(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type", "") in IMAGE_PROCESSORS


def build_vision(checkpoint: Checkpoint) -> tuple[Program, ImageSignature]:
    config = checkpoint.config
    refuse_own_code(config, "AutoModel", "AutoModelForImageClassification")
    refuse_quantized(config)
    if (channels := config.count("num_channels", 3)) not in (1, 3):
        raise config.unsupported("num_channels", channels, "1 (grey) or 3 (RGB)")
    steps = checkpoint.read_preprocessing(config.choice("model_type", IMAGE_PROCESSORS), channels)
    classifies = has_head(config, "ForImageClassification")
    labels = read_labels(config, may_repeat=True) if classifies else ()

    builder = ItemBuilder(np.uint8)
    body = (ResNet if config.values["model_type"] == "resnet" else Vit)(checkpoint, builder)
    scale, shift = np.array([steps.scale, steps.shift], np.float32)
    pixels = builder.feed(steps.grid, channels, scale=scale, shift=shift)
    features, width = body.features(pixels, bool(labels))
    if labels:  # one Program serves both tasks
        builder.join(features, builder.linear(features, *body.classifier(features, len(labels))))

    program, problem = builder.build(), config.get("problem_type", "")
    return program, ImageSignature(
        steps,
        program.max_length,
        body.pool_from,
        width,
        labels,
        multi_label=problem == "multi_label_classification",
        regression=problem == "regression",
        weights_digest=sha256(body.weights.checksums()).digest(),
    )
