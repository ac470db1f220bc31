import pytest

from tests.server.generating import DEVICE, LONG_CONTEXT
from tests.server.running import serving
from tests.tiny_decoders import save_decoder


@pytest.fixture(scope="session")
def folders(tiny):
    """A tiny checkpoint of each kind, by the name that `server` gives it."""
    return {head: tiny("bert", head) for head in ("embedder", "reranker", "classifier")}


@pytest.fixture(scope="session")
def server(folders):
    """It has the default settings, and is shared, so leave it idle and sound."""
    names = [word for name in folders for word in ("--name", name)]
    with serving(*folders.values(), *names) as server:
        yield server


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder"), max_position_embeddings=LONG_CONTEXT)


@pytest.fixture(scope="session")
def generating(folders, decoder, tmp_path_factory):
    """An embedder and a generator, with batches. It is shared too."""
    models = folders["embedder"], decoder, "--name", "embedder", "--name", "writer"
    flags = "--device", DEVICE, "--threads", 1, "--cache", "64MiB", "--max-requests", 20
    with serving(*models, *flags, "--data-dir", tmp_path_factory.mktemp("data")) as server:
        yield server
