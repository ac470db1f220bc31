import pytest

from tests.server.running import serving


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
