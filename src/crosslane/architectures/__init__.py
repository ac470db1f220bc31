"""Model definitions. Each turns a checkpoint into a Program, once for every back end."""

from crosslane.architectures.decoder import build_decoder, generates
from crosslane.architectures.encoder import Signature, build_encoder, is_classifier
from crosslane.architectures.vision import ImageSignature, build_vision, takes_images

__all__ = [
    "ImageSignature",
    "Signature",
    "build_decoder",
    "build_encoder",
    "build_vision",
    "generates",
    "is_classifier",
    "takes_images",
]
