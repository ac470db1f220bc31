import pytest

from tests.batches.clients import holding_after, keeping


@pytest.fixture(scope="session")
def embedder(tiny):
    return tiny("bert", "embedder")


@pytest.fixture(scope="session")
def client(tiny, embedder, tmp_path_factory):
    """Its batches wait while the file `client.hold` exists."""
    root = tmp_path_factory.mktemp("batches")
    models = embedder, tiny("bert", "reranker"), tiny("roberta", "embedder")
    names = ["--name", "embedder", "--name", "reranker", "--name", "other", "--max-body", "100000"]
    program = holding_after(0, root / "hold")
    with keeping(root / "data", *models, *names, program=program) as client:
        client.folder, client.hold = root / "data", root / "hold"
        yield client


@pytest.fixture
def held(client):
    client.hold.touch()
    yield
    client.hold.unlink(missing_ok=True)
