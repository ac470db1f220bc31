"""preprocessor_config.json: how an image of any size becomes a model's input."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from crosslane.checkpoints.settings import Settings
from crosslane.program import Grid

MAX_SIDE = 4096  # of what a model is fed, or of a step on the way there

_COMMON = {"resample": 3, "image_mean": 0.5, "image_std": 0.5, "crop_size": 224}
# What each of Transformers' processors does where the file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _COMMON | {"size": 224, "resample": 2},
    "DeiT": _COMMON | {"size": 256, "do_center_crop": True},
    "ConvNext": _COMMON | {"size": 384, "default_to_square": False},
    "Bit": _COMMON
    | {
        "size": 224,
        "default_to_square": False,
        "do_center_crop": True,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
_SIZE_FORMS = (
    {"height", "width"},
    {"shortest_edge"},
    {"shortest_edge", "longest_edge"},
    {"max_height", "max_width"},
)
_WARPS_FROM = 384  # ConvNeXt's processor crops only smaller sizes
_FILTERS = "0 (nearest), 1 (Lanczos), 2 (bilinear), 3 (bicubic), 4 (box) or 5 (Hamming)"


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized, and then cropped about its centre by each of `crops` in turn."""

    size: dict[str, int]  # in one of the forms above, or empty for no resizing
    resample: int  # Pillow's number for the filter
    crops: tuple[Grid, ...]
    scale: tuple[float, ...]  # for each channel: an input is a byte * scale + shift
    shift: tuple[float, ...]

    @property
    def grid(self) -> Grid:
        return self.crops[-1] if self.crops else (self.size["height"], self.size["width"])

    @property
    def channels(self) -> int:
        return len(self.scale)

    def resized(self, height: int, width: int) -> Grid:
        """Each form rounds as Transformers does."""
        short, long = sorted((height, width))
        match self.size:
            case {"height": height, "width": width}:
                return height, width
            case {"max_height": tall, "max_width": wide}:
                factor = min(tall / height, wide / width)
                return max(int(height * factor), 1), max(int(width * factor), 1)
            case {"shortest_edge": wanted}:
                most = self.size.get("longest_edge", float("inf"))
                exact = most * short / long if long / short * wanted > most else wanted
                if round(exact) != short:
                    short, long = max(round(exact), 1), max(int(exact * long / short), 1)
        return (long, short) if width <= height else (short, long)


def read_preprocessing(file: Settings, usual: str, channels: int) -> Preprocessing:
    """`usual` is the kind of processor that the model has, if the file names none."""
    key = (
        "image_processor_type" if file.get("image_processor_type", "") else "feature_extractor_type"
    )
    name = file.get(key, usual)
    kind = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", name)
    if kind not in _DEFAULTS:
        raise file.unsupported(key, name, ", ".join(f"{each}ImageProcessor" for each in _DEFAULTS))
    stated = {key: value for key, value in file.values.items() if value is not None}
    settings = Settings(file.path, _DEFAULTS[kind] | stated)
    settings.expect("do_pad", False)
    if not 0 <= (resample := settings.require("resample", int)) <= 5:
        raise settings.error(f"resample is {resample}; set it to {_FILTERS}")

    size: dict[str, int] = {}
    crops: list[Grid] = []
    if settings.get("do_resize", True):
        size = _size(settings, "size", settings.get("default_to_square", True))
        if kind == "ConvNext":
            size, crops = _convnext(settings, size)
    if settings.get("do_center_crop", False):
        crop = _size(settings, "crop_size", True)
        if "height" not in crop:
            raise settings.error("crop_size must have a height and a width; correct it")
        crops.append((crop["height"], crop["width"]))
    if not crops and "height" not in size:
        raise settings.error(
            "these settings leave images in differing sizes, which is not supported; give size a "
            "height and a width, with do_resize, or set do_center_crop"
        )
    return Preprocessing(size, resample, tuple(crops), *_affine(settings, channels))


def _size(settings: Settings, key: str, square: bool) -> dict[str, int]:
    """Older files give one number, or two."""
    match stated := settings.values[key]:
        case dict():
            size = {name: value for name, value in stated.items() if value is not None}
        case [height, width]:
            size = {"height": height, "width": width}
        case _:
            size = {"height": stated, "width": stated} if square else {"shortest_edge": stated}
    if set(size) not in _SIZE_FORMS or not all(
        _is_number(side) and 1 <= side <= MAX_SIDE and side == int(side) for side in size.values()
    ):
        raise settings.error(
            f"{key} is {reprlib.repr(stated)}; set it to a whole number from 1 to {MAX_SIDE}, or "
            "to an object with a height and a width, or with a shortest_edge"
        )
    return {name: int(side) for name, side in sorted(size.items())}


def _convnext(settings: Settings, size: dict[str, int]) -> tuple[dict[str, int], list[Grid]]:
    if (side := size.get("shortest_edge")) is None:
        raise settings.error("size must have a shortest_edge, for ConvNeXt's processor; correct it")
    if side >= _WARPS_FROM:
        return {"height": side, "width": side}, []
    share = settings.get("crop_pct", 0.875)
    if not side / MAX_SIDE <= share <= side:
        raise settings.error(f"crop_pct is {share}; set it to a share of 1, such as 0.875")
    return {"shortest_edge": int(side / share)}, [(side, side)]


def _affine(settings: Settings, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    factor, mean, spread = 1.0, [0.0] * channels, [1.0] * channels
    if settings.get("do_rescale", True):
        factor = settings.get("rescale_factor", 1 / 255)
        if not 0 < factor < 1e6:
            raise settings.error(f"rescale_factor is {factor}; set it to a number such as 0.0039")
    if settings.get("do_normalize", True):
        mean = _per_channel(settings, "image_mean", channels)
        spread = _per_channel(settings, "image_std", channels)
        if min(spread) < 1e-6:
            raise settings.error(f"image_std is {spread}; set it to numbers above 0")
    shift = tuple(-middle / each for middle, each in zip(mean, spread, strict=True))
    return tuple(factor / each for each in spread), shift


def _per_channel(settings: Settings, key: str, channels: int) -> list[float]:
    stated = settings.values[key]
    values = stated if isinstance(stated, list) else [stated] * channels
    if len(values) != channels or not all(map(_is_number, values)):
        raise settings.error(
            f"{key} is {reprlib.repr(stated)}; set it to a number, or to a list of {channels}"
        )
    return list(map(float, values))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e6
