import json
from functools import cache

import pytest

from tests.gguf.writer import save
from tests.tiny_decoders import save_decoder


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    """`decoder(family, **config)` is the folder of a small random decoder. Do not edit it."""

    @cache
    def folder(family, config):
        return save_decoder(tmp_path_factory.mktemp(family), family, **json.loads(config))

    return lambda family="llama", **config: folder(family, json.dumps(config))


@pytest.fixture(scope="session")
def sample(decoder, tmp_path_factory):
    """A sound file. Do not edit it."""
    return save(decoder(), tmp_path_factory.mktemp("sample") / "sample.gguf", "Q8_0")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
