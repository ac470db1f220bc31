"""Model definitions. Each turns a checkpoint into a Program, once for every back end."""

from crosslane.architectures.decoder import build_decoder, generates
from crosslane.architectures.encoder import Signature, build_encoder, is_classifier

__all__ = ["Signature", "build_decoder", "build_encoder", "generates", "is_classifier"]
