"""Small random checkpoints that take images, and images to give them. Transformers is the oracle.

PyTorch is imported only by what needs it.
"""

import io
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

REAL = ["google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50"]
LABELS = ("red", "green", "blue")

_NORMAL = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_TRANSFORMER = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_DINO = (
    _TRANSFORMER | {"image_size": 49, "patch_size": 7, "mlp_ratio": 2},
    _NORMAL
    | {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 28},
)
# Each family's config, and its preprocessing.
FAMILIES = {
    "vit": (
        _TRANSFORMER | {"image_size": 32, "patch_size": 8, "intermediate_size": 96},
        {"image_processor_type": "ViTImageProcessor", "size": 32},
    ),
    "dinov2": _DINO,
    "dinov2_with_registers": _DINO,
    "resnet": (
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]},
        _NORMAL | {"image_processor_type": "ConvNextImageProcessor", "size": 32},
    ),
}


def picture(seed=0, width=60, height=44):
    """An RGB image with blobs of colour and some grain. No two seeds or orientations look alike."""
    random = np.random.default_rng(seed)
    blobs = Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8))
    smooth = np.asarray(blobs.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + random.normal(0, 12, smooth.shape)).clip(0, 255).astype("u1"))


def photographs(count):
    """scikit-learn's two sample photographs, and then seeded crops of them."""
    folder = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
    wholes = [Image.open(folder / name).convert("RGB") for name in ("china.jpg", "flower.jpg")]
    boxes = np.random.default_rng(0).integers((0, 0, 380, 260), (260, 160, 640, 427), (count, 4))
    return [*wholes, *(wholes[at % 2].crop(box) for at, box in enumerate(boxes.tolist()))][:count]


def table(answers):
    """What `classify` gives, as an array."""
    return np.array([list(answer.values()) for answer in answers])


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def save_vision(folder, family="vit", head="classifier", preprocessing=None, **config):
    """`head` is plain or classifier. Every embedding has 64 dimensions."""
    import transformers

    settings, usual = FAMILIES[family]
    model_class = transformers.AutoModel
    if head == "classifier":
        settings = settings | {"id2label": dict(enumerate(LABELS))}
        model_class = transformers.AutoModelForImageClassification
    model = model_class.from_config(transformers.AutoConfig.for_model(family, **settings | config))
    _randomize(model)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(usual | (preprocessing or {})))
    return folder


def _randomize(model):
    """Make every parameter and statistic matter, with outlier channels, as real models have."""
    import torch

    torch.set_num_threads(1)
    generator = torch.Generator().manual_seed(0)
    model.requires_grad_(False)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            parameter.normal_(generator=generator)
            if name == "bias":
                parameter *= 0.1
            elif isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                parameter *= 1.2 * parameter[0].numel() ** -0.5
            elif isinstance(module, torch.nn.LayerNorm | torch.nn.BatchNorm2d):
                parameter.mul_(0.1).add_(1)
                parameter[3] = 2.5
        if isinstance(module, torch.nn.LayerNorm):
            module.weight[17], module.bias[17] = 0.2, -5
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.3, generator=generator)
            module.running_var.uniform_(0.5, 3, generator=generator)
            module.running_var[1], module.weight[1] = 2e-5, 0.004  # epsilon matters here


@cache
def _processor_class(name):
    import transformers

    return getattr(transformers, name.replace("FeatureExtractor", "ImageProcessor") + "Pil")


def expected_inputs(settings, images):
    """What Transformers' PIL processor makes of the images: [images, channels, height, width]."""
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    processor = _processor_class(name or "ViTImageProcessor").from_dict(dict(settings))
    return np.stack(processor(images)["pixel_values"])


def expected(model, images):
    """Transformers' embeddings of PIL images, and its probabilities if there is a classifier."""
    import torch
    import transformers
    from transformers.utils import cached_file

    with open(cached_file(str(model), "preprocessor_config.json")) as file:  # noqa: PTH123
        pixels = torch.from_numpy(expected_inputs(json.load(file), images))
    (name,) = transformers.AutoConfig.from_pretrained(model).architectures
    network, found = getattr(transformers, name).from_pretrained(model).float().eval(), []
    network.base_model.register_forward_hook(lambda _, __, output: found.append(output))
    with torch.no_grad():
        logits = getattr(network(pixels), "logits", None)
    (body,) = found
    vectors = body.pooler_output.flatten(1) if "ResNet" in name else body.last_hidden_state[:, 0]
    return vectors.numpy(), None if logits is None else logits.softmax(1).numpy()
