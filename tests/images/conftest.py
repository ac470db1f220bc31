import json
from functools import cache

import pytest

from crosslane.architectures import ImageSignature
from crosslane.checkpoints import Settings
from crosslane.checkpoints.preprocessing import read_preprocessing
from crosslane.engine.images.interface import ImageInterface
from tests.tiny_vision import save_vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing(family, head, **config)` is the folder of a small checkpoint. Do not edit it."""

    @cache
    def folder(family, head, config):
        return save_vision(tmp_path_factory.mktemp(family), family, head, **json.loads(config))

    return lambda family="vit", head="classifier", **config: folder(
        family, head, json.dumps(config)
    )


@pytest.fixture(scope="session")
def interface():
    """`interface(**settings)` preprocesses as those say, with no model behind it."""

    def make(**settings):
        steps = read_preprocessing(Settings("preprocessor_config.json", settings), "ViT", 3)
        signature = ImageSignature(steps, 1, 0, 8, (), False, False, b"")
        return ImageInterface("model", "fp32", signature)

    return make
